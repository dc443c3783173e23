// What only sm_90 can do: the copy engine, barriers in scratch, and products of a warpgroup.
// Tests replace this file too. `loops/warpgroups.py` says what each routine is for.

struct alignas(64) TensorMap { u64 opaque[16]; };
#define MAP_PARAMETER const __grid_constant__ TensorMap

// With a call anywhere in a kernel, as a failed assertion is, the assembler runs products one by one.
#define fail(problem) __trap()

ROUTINE void open_barrier(i64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(scratch_address(barrier)), "r"(arrivals) : "memory");
}
ROUTINE void cluster_barrier() {
  __syncwarp();
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
ROUTINE void arrive(i64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(scratch_address(barrier)) : "memory");
}
ROUTINE void arrive_in_block(i64* barrier, int block) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, block)) : "memory");
}
ROUTINE void arrive_expecting(i64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(scratch_address(barrier)), "r"(bytes) : "memory");
}
ROUTINE void arrive_after_copies(i64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(scratch_address(barrier)) : "memory");
}
ROUTINE void await_phase(i64* barrier, int parity) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(scratch_address(barrier)), "r"(parity) : "memory");
}

ROUTINE int increment(int* counter) { return atomicAdd(counter, 1); }
ROUTINE void warp_barrier() { __syncwarp(); }
ROUTINE void named_barrier(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
ROUTINE void signal_barrier(int name, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
ROUTINE void fence_scratch() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
template <int count> ROUTINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count)); }
template <int count> ROUTINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count)); }

ROUTINE void copy_or_zero(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(scratch_address(to)), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}

#define COPY_TILE(rank, corner) \
  if (count == rank && blocks == 1) \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {" corner "}], [%2];" OPERANDS); \
  if (count == rank && blocks > 1) \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {" corner "}], [%2], %3;" OPERANDS);
#define OPERANDS ::"r"(scratch_address(to)), "l"(&map), "r"(scratch_address(barrier)), "h"((u16)((1 << blocks) - 1)), \
  "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]) : "memory"
template <int blocks, typename... Corner> ROUTINE void copy_tile(void* to, const TensorMap& map, i64* barrier, Corner... corner) {
  const int count = sizeof...(corner), at[5] = {(int)corner...};
  COPY_TILE(2, "%4, %5") COPY_TILE(3, "%4, %5, %6") COPY_TILE(4, "%4, %5, %6, %7") COPY_TILE(5, "%4, %5, %6, %7, %8")
}

ROUTINE void store_matrices(void* row, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(scratch_address(row)), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// The fields are the start, the leading offset, the 1,024 bytes from 8 rows to the next 8, and the swizzle.
ROUTINE u64 describe_matrix(const void* base, int beyond, int panel_bytes) {
  return joined(((scratch_address(base) & 0x3ffff) >> 4) + (beyond >> 4) + (panel_bytes >> 4 << 16), 64 | 1 << 30);
}
// A kernel defines `multiply_tiles` for each form that it uses, since the instruction lists all its sums.
template <int width, bool is_bfloat16, bool transposes_left, bool transposes_right> struct ProductForm {};
ROUTINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ROUTINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> ROUTINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory"); }
// Keeps the compiler from moving reads of the sums above the wait for them.
template <int count> ROUTINE void pin(float (&sums)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
