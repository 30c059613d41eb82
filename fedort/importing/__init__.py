"""`fedort import`: from a Hugging Face model to a folder that trains. Only this needs PyTorch."""
