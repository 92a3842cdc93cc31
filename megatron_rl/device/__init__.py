"""What this machine can do. The only package that patches torch or Megatron."""
