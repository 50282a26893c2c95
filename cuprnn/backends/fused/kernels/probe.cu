// For asking the driver how many clusters fit on the GPU.
extern "C" __global__ void probe() {}
