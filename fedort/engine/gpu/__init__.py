"""Training on a GPU. CUDA and WebGPU share all of it but the table in `device` and a module each."""
