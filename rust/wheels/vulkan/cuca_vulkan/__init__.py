"""The Vulkan engine of cuca. Import `cuca`, which finds it."""
