"""What a job needs of a GPU's memory, by arithmetic from its flags. Every size is in bytes, on one rank."""
