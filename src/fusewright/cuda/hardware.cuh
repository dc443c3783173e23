// Everything in a kernel that only a GPU can do. Tests replace this file to run kernels on a CPU.

#define ROUTINE static __device__ __forceinline__
#define KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)
#define CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)

extern __shared__ __align__(1024) char scratch[];

ROUTINE unsigned block_index() { return blockIdx.x; }
ROUTINE unsigned thread_index() { return threadIdx.x; }
ROUTINE void fail(const char* problem) { __assertfail(problem, "fusewright", 0, "kernel", 1); }
ROUTINE void barrier() { __syncthreads(); }

// A launch may begin while the one before it is still running. This waits for its results.
ROUTINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

ROUTINE unsigned word_xor(unsigned x, int distance) { return __shfl_xor_sync(~0u, x, distance); }
ROUTINE unsigned word_from(unsigned x, int lane) { return __shfl_sync(~0u, x, lane); }

ROUTINE unsigned scratch_address(const void* p) { return (unsigned)__cvta_generic_to_shared(p); }

template <int bytes> ROUTINE void copy_async(void* to, const void* from) {
  if (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(scratch_address(to)), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(scratch_address(to)), "l"(from), "n"(bytes) : "memory");
  }
}
ROUTINE void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> ROUTINE void await() { asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory"); }

#if __CUDA_ARCH__ >= 900
// Blocks of a cluster store into each other's scratch and count the bytes on a mailbox there.
// Unlike a cluster barrier, that does not wait for a block's earlier global stores.
ROUTINE void open_mailboxes(long long* boxes) {
  if (threadIdx.x < 2) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(scratch_address(boxes + threadIdx.x)) : "memory");
  if (blockDim.x < 2) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(scratch_address(boxes + 1)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
ROUTINE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
ROUTINE unsigned in_block(const void* own, int block) {
  unsigned theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(scratch_address(own)), "r"(block));
  return theirs;
}
#define SEND(type, suffix, constraint) ROUTINE void send(type* own, type x, int block, long long* boxes, int turn) { \
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." suffix " [%0], %1, [%2];" \
               ::"r"(in_block(own, block)), constraint(x), "r"(in_block(boxes + (turn & 1), block)) : "memory"); }
SEND(int, "b32", "r") SEND(float, "f32", "f") SEND(long long, "b64", "l") SEND(double, "f64", "d")
ROUTINE void receive(int bytes, long long* boxes, int turn) {
  unsigned box = scratch_address(boxes + (turn & 1));
  if (threadIdx.x == 0) asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(box), "r"(bytes) : "memory");
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(box), "r"(turn >> 1 & 1) : "memory");
}
#endif

ROUTINE void warm(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }
// For weights, which would only push the activations out of L1. The neighbouring step is fetched too.
template <typename Four> ROUTINE Four read_once(const Four* p) {
  Four w;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3]) : "l"(p));
  return w;
}
#define MULTIPLY(name, type) ROUTINE void name(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) { \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)); }
MULTIPLY(multiply_bfloat16, "bf16") MULTIPLY(multiply_float16, "f16")

ROUTINE unsigned funnel(unsigned low, unsigned high, unsigned bits) { return __funnelshift_r(low, high, bits); }
ROUTINE unsigned pick_bytes(unsigned low, unsigned high, unsigned picks) { return __byte_perm(low, high, picks); }
ROUTINE unsigned opaque(unsigned x) { asm volatile("" : "+r"(x)); return x; }

// For sm_90, ptxas makes one instruction of `max(a - b, c)`, and computes `b - a` if it finds only
// afterwards that `a` is a constant (CUDA 12.8 to 13.5). That happens to an integer that is made
// from a constant float and clamped in 64 bits. A permutation that moves no byte hides its value.
ROUTINE int unfolded(int x) { asm("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(x)); return x; }
ROUTINE long long unfolded(long long x) {
  asm("{.reg .b32 low, high; mov.b64 {low, high}, %0; prmt.b32 low, low, 0, 0x3210; mov.b64 %0, {low, high};}" : "+l"(x));
  return x;
}

ROUTINE unsigned narrow_bfloat16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
ROUTINE unsigned narrow_float16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
ROUTINE float widen_float16(unsigned short x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}

// Arithmetic on pairs rounds once, as computing in float32 and rounding does. bfloat16 has only
// a fused multiply-add before sm_90, and the other operations are exact cases of it.
#define PAIRED(name, instruction) ROUTINE unsigned name(unsigned a, unsigned b) { \
  unsigned c; asm("{.reg .b32 k;" instruction "}" : "=r"(c) : "r"(a), "r"(b)); return c; }
PAIRED(add_float16, "add.rn.f16x2 %0, %1, %2;")
PAIRED(sub_float16, "sub.rn.f16x2 %0, %1, %2;")
PAIRED(mul_float16, "mul.rn.f16x2 %0, %1, %2;")
PAIRED(add_bfloat16, "mov.b32 k, 0x3f803f80; fma.rn.bf16x2 %0, %2, k, %1;")
PAIRED(sub_bfloat16, "mov.b32 k, 0xbf80bf80; fma.rn.bf16x2 %0, %2, k, %1;")
PAIRED(mul_bfloat16, "mov.b32 k, 0x80008000; fma.rn.bf16x2 %0, %1, %2, k;")

ROUTINE float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
ROUTINE float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
ROUTINE float approximate_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
ROUTINE float subnormal_exp2(float x) { asm("ex2.approx.f32 %0, %0;" : "+f"(x)); return x; }
ROUTINE float approximate_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

template <typename T> ROUTINE void atomic_add(T* p, T x) { atomicAdd(p, x); }
template <typename T> ROUTINE T compare_and_swap(T* p, T expected, T x) { return atomicCAS(p, expected, x); }
