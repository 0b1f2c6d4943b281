"""The Metal engine of cuca. Import `cuca`, which finds it."""
