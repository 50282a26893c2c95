// Everything that only a GPU can do. The tests swap this header for one that runs on the host.
#ifndef CUPRNN_PRIMITIVES
#define CUPRNN_PRIMITIVES

#include "words.cuh"

#if __CUDA_ARCH__ >= 700
#define IN_CONSTANT_MEMORY __grid_constant__
#else
#define IN_CONSTANT_MEMORY
#endif

#define NVRTC_VERSION (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

// A kernel may start while the one before it still runs, and then waits here until that has ended.
INLINE void await_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called it, the next kernel may start. That takes SMs, so a long one calls it late.
INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// It leaves registers for so many blocks on an SM.
#define CROWDED_KERNEL(name, threads, blocks, Arguments)        \
  INLINE void name##_body(const Arguments& args);               \
  extern "C" __global__ void __launch_bounds__(threads, blocks) \
      name(const IN_CONSTANT_MEMORY Arguments args) {           \
    await_last_kernel(), name##_body(args);                     \
  }                                                             \
  INLINE void name##_body(const Arguments& args)
#define KERNEL(name, threads, Arguments) CROWDED_KERNEL(name, threads, 1, Arguments)

// Where a thread is.

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_index() { return blockIdx.x; }
INLINE int block_count() { return gridDim.x; }

extern __shared__ __align__(1024) char shared_bytes[];
template <class Layout> INLINE Layout& shared_memory() { return *reinterpret_cast<Layout*>(shared_bytes); }

INLINE void pause_for(Index cycles) {
  for (const Index end = clock64() + cycles; clock64() < end;) {
  }
}

// Numbers.

INLINE Word bits_of(float value) { return __float_as_uint(value); }
INLINE float float_of(Word bits) { return __uint_as_float(bits); }

INLINE Word pack_float16(float low, float high) {
  Word pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair)
      : "f"(high), "f"(low));
#endif
  return pair;
}

// What is too large becomes the largest finite value.
INLINE Word pack_finite_float16(float low, float high) {
  Word pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE Word pack_bfloat16(float low, float high) {
  Word pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float unpack_float16(Word pair, int half) {
  float value;
  if (half) asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h;}" : "=f"(value) : "r"(pair));
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(value) : "r"(pair));
  return value;
}

INLINE Word round_to_tf32(float value) {
  Word bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));  // it takes three instructions
#endif
  return bits;
}

// `word & mask | bits` in one instruction. The compiler spends two on two constants.
INLINE Word masked_or(Word word, Word mask, Word bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

INLINE float unfused_add(float a, float b) { return __fadd_rn(a, b); }
INLINE double unfused_add(double a, double b) { return __dadd_rn(a, b); }

// NaN if either is.
INLINE double larger(double a, double b) { return a > b || a != a ? a : b; }
INLINE float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// Good to 11 bits.
INLINE float rough_tanh(float x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

// These are good to a unit or two in the last place.
INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float quick_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float quick_log2(float x) { return __log2f(x); }

// Good to 1e-6, and to as much as x itself is.
INLINE float quick_cos(float x) { return __cosf(x); }

// Hides a value's origin, so that what is derived from it is not hoisted into registers of its own.
INLINE Word opaque(Word value) {
  asm volatile("" : "+r"(value));
  return value;
}

// `first + row * pitch` in global memory, in one instruction. Left to itself, the compiler mixes
// constant offsets into the sum and spends six on each.
template <class Value> INLINE Value* row_of(Value* first, int row, int pitch) {
  Value* address;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(pitch * int(sizeof(Value))), "l"(first));
  __builtin_assume(__isGlobal(address));
  return address;
}

// A load of what no thread of this launch writes. The compiler may move it past stores and barriers,
// and past `await_last_kernel`.
template <class Value> INLINE Value load_unchanging(const Value* source) { return __ldg(source); }
INLINE Vector<double, 4> load_unchanging(const Vector<double, 4>* source) { return *source; }
INLINE Vector<float, 4> load_unchanging(const Vector<float, 4>* source) {
  const float4 four = __ldg(reinterpret_cast<const float4*>(source));
  return {four.x, four.y, four.z, four.w};
}

// Warps.

template <class Value> INLINE Value shuffle_xor(Value value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}
INLINE int shuffle(int value, int lane) { return __shfl_sync(~0u, value, lane); }
INLINE void sync_warp() { __syncwarp(); }
INLINE bool any_in_warp(bool flag) { return __any_sync(~0u, flag); }

// sums (16, 8) += a (16, 8 words) · b (8 words, 8). Lane 4r + q holds a[r][q], a[r + 8][q], a[r][q + 4],
// a[r + 8][q + 4]; b[q][r], b[q + 4][r]; and sums[r][2q], [r][2q + 1], [r + 8][2q], [r + 8][2q + 1].
#define DEFINE_MMA(name, shape, type)                                       \
  INLINE void name(float (&sums)[4], const Words<4>& a, Word b0, Word b1) { \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type             \
        ".f32 "                                                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));    \
  }
DEFINE_MMA(mma_float16, "m16n8k16", "f16")
DEFINE_MMA(mma_bfloat16, "m16n8k16", "bf16")
DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")

// Loads N matrices of 8 lines of 16 bytes from shared memory. Lane 8i + r names line r of matrix i. Lane
// 4r + q gets word q of line r or, if TRANSPOSED, the 16-bit elements r of lines 2q and 2q + 1.
template <int N, bool TRANSPOSED> INLINE Words<N> load_matrices(const void* line) {
  Words<N> w;
  const Word at = __cvta_generic_to_shared(line);
#define LOAD_FOUR(how)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])                          \
               : "r"(at)                                                                 \
               : "memory")
  static_assert(N == 4 || TRANSPOSED);
  if constexpr (N == 2)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(w[0]), "=r"(w[1])
                 : "r"(at)
                 : "memory");
  else if constexpr (TRANSPOSED) LOAD_FOUR(".trans");
  else LOAD_FOUR("");
#undef LOAD_FOUR
  return w;
}

// Blocks and clusters. Clusters and the trade in registers need sm_90.

INLINE void sync_block() { __syncthreads(); }

// A numbered barrier for COUNT of the block's threads.
template <int NUMBER, int COUNT> INLINE void sync_at() {
  asm volatile("barrier.sync %0, %1;" ::"n"(NUMBER), "n"(COUNT) : "memory");
}

// Changes the registers of four warps from FROM to TO, out of the block's own.
template <int FROM, int TO> INLINE void trade_registers() {
  if constexpr (TO < FROM) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(TO));
  if constexpr (TO > FROM) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TO));
}

INLINE void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
                   : "memory");
}

INLINE Word shared_address(const void* pointer) { return Word(__cvta_generic_to_shared(pointer)); }

INLINE Word peer_address(const void* pointer, int peer) {
  Word address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(peer));
  return address;
}

// A barrier in shared memory. A phase ends when `count` threads have arrived, and any others may wait for
// that.
struct alignas(8) Mbarrier {
  unsigned long long state;

  INLINE void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }

  INLINE void arrive() {
    asm volatile("{.reg .b64 phase; mbarrier.arrive.shared.b64 phase, [%0];}" ::"r"(shared_address(this))
                 : "memory");
  }

#define POLL(how)                                                                 \
  asm volatile("{.reg .pred done; again: mbarrier." how                           \
               " done, [%0], %1; @!done bra again;}" ::"r"(shared_address(this)), \
               "r"(phase_parity)                                                  \
               : "memory")

  INLINE void wait(int phase_parity) {
#if __CUDA_ARCH__ >= 900
    POLL("try_wait.parity.shared.b64");
#else
    POLL("test_wait.parity.shared.b64");
#endif
  }

  // For what other blocks of the cluster did to shared memory. It empties L1.
  INLINE void wait_for_cluster(int phase_parity) { POLL("try_wait.parity.acquire.cluster.shared.b64"); }

  // The same, but it keeps L1, and waits for the thread's own loads instead.
  INLINE void wait_keeping_l1(int phase_parity) {
#if NVRTC_VERSION >= 1208
    POLL("try_wait.parity.relaxed.cluster.shared.b64");
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
    wait_for_cluster(phase_parity);
#endif
  }
#undef POLL
};

// Counts the bytes that a cluster's blocks send to this one. A phase ends when all that are expected are in.
struct TransactionBarrier : Mbarrier {
  INLINE void init() { Mbarrier::init(1); }
  INLINE void wait(int phase_parity) { wait_keeping_l1(phase_parity); }

  INLINE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
};

// Writes to block `peer` of the cluster. `target` and `barrier` are this block's copies of the peer's.
template <int N>
INLINE void store_to_peer(int peer, void* target, TransactionBarrier& barrier, const Words<N>& w) {
  const Word to = peer_address(target, peer), counter = peer_address(&barrier, peer);
#define STORE "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
  if constexpr (N == 1)
    asm volatile(STORE ".b32 [%0], %2, [%1];" ::"r"(to), "r"(counter), "r"(w[0]) : "memory");
  else if constexpr (N == 2)
    asm volatile(STORE ".v2.b32 [%0], {%2, %3}, [%1];" ::"r"(to), "r"(counter), "r"(w[0]), "r"(w[1])
                 : "memory");
  else
    asm volatile(STORE ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to), "r"(counter), "r"(w[0]), "r"(w[1]),
                 "r"(w[2]), "r"(w[3])
                 : "memory");
#undef STORE
}

// The whole GPU: these go to L2, where every block sees them.

INLINE Words<4> load_from_l2(const Word* source) {
  Words<4> w;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(source)
               : "memory");
  return w;
}

template <int N> INLINE void store_to_l2(Word* target, const Words<N>& w) {
  if constexpr (N == 1)
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(target), "r"(w[0]) : "memory");
  else if constexpr (N == 2)
    asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(w[0]), "r"(w[1])
                 : "memory");
  else
    asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(w[0]), "r"(w[1]),
                 "r"(w[2]), "r"(w[3])
                 : "memory");
}

// One-way fences cost less than a full one, but need sm_90 and CUDA 12.8.
#if __CUDA_ARCH__ >= 900 && NVRTC_VERSION >= 1208
INLINE void release_fence() { asm volatile("fence.release.gpu;" ::: "memory"); }
INLINE void acquire_fence() { asm volatile("fence.acquire.gpu;" ::: "memory"); }
#else
INLINE void release_fence() { __threadfence(); }
INLINE void acquire_fence() { __threadfence(); }
#endif

// A barrier for some blocks of a cooperative launch. `arrivals` only ever grows, so it needs no reset.
INLINE void sync_blocks(Index* arrivals, int blocks) {
  __syncthreads();
  if (blocks == 1) return;
  if (threadIdx.x == 0) {
    auto* const counter = reinterpret_cast<unsigned long long*>(arrivals);
    release_fence();
    unsigned long long arrived = atomicAdd(counter, 1ull) + 1;
    const unsigned long long all = (arrived + blocks - 1) / blocks * blocks;
    while (arrived < all) arrived = *static_cast<volatile unsigned long long*>(counter);
    acquire_fence();
  }
  __syncthreads();
}

// Copies from global to shared memory that no register waits for.

INLINE void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// It reads the bytes that are `present`, and fills the rest with zeros.
template <int BYTES> INLINE void copy_some_async(void* target, const void* source, int present) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
                 "r"(present)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)), "l"(source),
                 "n"(BYTES), "r"(present)
                 : "memory");
}

// The same for all or nothing, which takes fewer instructions.
template <int BYTES> INLINE void copy_async(void* target, const void* source, bool exists) {
#define COPY(cache)                                                                    \
  asm volatile("{.reg .pred lacks; setp.eq.b32 lacks, %3, 0; cp.async." cache          \
               ".shared.global [%0], [%1], %2, lacks;}" ::"r"(shared_address(target)), \
               "l"(source), "n"(BYTES), "r"(int(exists))                               \
               : "memory")
  if constexpr (BYTES == 16) COPY("cg");
  else COPY("ca");
#undef COPY
}

INLINE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last LATEST groups that `end_copies` closed.
template <int LATEST> INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

#endif
