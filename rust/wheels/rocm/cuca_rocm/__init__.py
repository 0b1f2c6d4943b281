"""The ROCm engine of cuca. Import `cuca`, which finds it."""
