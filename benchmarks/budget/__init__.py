"""What decoding and training ask of a GPU, counted on a CPU."""
