// Block n takes a checksum of a sample of array n, and stores it or compares it. `seal.py` sets the macros.
typedef unsigned long long Address;

struct Span {
  Address first, bytes;
};

struct Arguments {
  unsigned* checksums;     // (arrays, THREADS)
  unsigned char* changed;  // flags in the host's memory for w, x, a given value and the rest; null to store
  Span arrays[MOST], results[MOST];
};

extern "C" __global__ void __launch_bounds__(THREADS) cuprnn_seal(const Arguments args) {
  // In words of two bytes, since a half type's arrays are aligned to no more.
  constexpr int RUN = RUN_BYTES / 2, SPREAD = RUNS * RUN, SAMPLE = SAMPLE_BYTES / 2, SPARSE_SAMPLES = 32;
  Span array = {};
#pragma unroll
  for (int n = 0; n < MOST; n++)
    if (n == blockIdx.x) array = args.arrays[n];
  const unsigned char* const bytes = (const unsigned char*)array.first;
  const Address skipped = array.first % 2, words = array.bytes ? (array.bytes - skipped) / 2 : 0;
  const unsigned short* const values = (const unsigned short*)(bytes + skipped);
  const Address gap = words > SAMPLE ? words - SAMPLE : 0, stride = RUN + gap / RUNS;

  unsigned sum = array.bytes ? bytes[0] | bytes[array.bytes - 1] << 8 : 0;  // flags may have odd ends
  // Zeros say nothing of a sparse x or given value, such as a one-hot one. The runs then move on.
  for (int shift = 0; shift < SPARSE_SAMPLES * RUN; shift += RUN) {
    unsigned seen = 0;
#pragma unroll
    for (int n = 0; n < SAMPLE / THREADS; n++) {
      const int i = n * THREADS + threadIdx.x;
      const Address at = i < SPREAD ? i / RUN * stride + i % RUN + shift : gap + i;
      const unsigned value = at < words ? values[at] : 0;
      sum = sum * 0x9E3779B1u + value, seen |= value;
    }
    sum++;
    if (blockIdx.x == 0 || blockIdx.x >= ALWAYS_READ || shift + RUN >= stride || __syncthreads_or(seen)) break;
  }
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");  // it may have started beside the pass's last kernel
#endif
  unsigned& stored = args.checksums[blockIdx.x * THREADS + threadIdx.x];
  if (!args.changed) {
    stored = sum;
    return;
  }
  if (!__syncthreads_or(stored != sum)) return;
  args.changed[blockIdx.x < ALWAYS_READ ? min(blockIdx.x, 2u) : 3u] = 1;
#pragma unroll
  for (int n = 0; n < MOST; n++)
    for (Address i = threadIdx.x; i < args.results[n].bytes / 2; i += THREADS)
      ((unsigned short*)args.results[n].first)[i] = 0xFFFF;  // a NaN in every type
}
