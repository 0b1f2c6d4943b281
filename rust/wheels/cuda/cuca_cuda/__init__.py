"""The CUDA engine of cuca. Import `cuca`, which finds it."""
