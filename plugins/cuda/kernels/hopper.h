#pragma once

// The primitives that only Hopper has: the copy engine, its barriers, and products by a *group* of
// four warps. As with warp.h, the tests' emulator has them too, and its rules apply.

#include "kernels/kernel.h"

namespace lockstep::gpu {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kLanes;
inline constexpr int kGroupRows = 64;  ///< Of a group's product. Each warp has 16.

/// In shared memory a matrix is cut into *panels* of kPanelWidth columns. A panel starts on
/// kPanelAlignment bytes, and its rows are *lines*, whose vectors are permuted.
inline constexpr int kPanelAlignment = 1024;
inline constexpr int kLineBytes = kPanelWidth * sizeof(Bf16);
using PanelLine = Vector<Bf16>[kPanelWidth / 8];

/// Where a panel holds that vector of that line.
LOCKSTEP_DEVICE Vector<Bf16>* panel_vector(PanelLine* panel, int line, int vector) {
  return &panel[line][vector ^ (line % 8)];
}

/// A phase ends when enough threads have arrived, and so have all the bytes that they expect.
struct Barrier {
  uint64_t state;
};

}  // namespace lockstep::gpu

#ifndef __CUDACC__
#include "cuda/emulator/hopper.h"
#else

namespace lockstep::gpu {

LOCKSTEP_DEVICE void init_barrier(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

LOCKSTEP_DEVICE void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

LOCKSTEP_DEVICE void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

/// The whole warp waits until the barrier's current phase has another parity than this.
LOCKSTEP_DEVICE void wait_phase(Barrier& barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
      "@!ended bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
  sync_warp();  // A lane that fell two phases behind would wait for ever.
}

/// Lets the copy engine and the tensor cores see this thread's writes to shared memory.
LOCKSTEP_DEVICE void publish_writes() { asm volatile("fence.proxy.async;" ::: "memory"); }

LOCKSTEP_DEVICE void prefetch_map(const BoxMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Starts to copy the box with that corner into panels. The map is in the kernel's argument.
LOCKSTEP_DEVICE void copy_box(void* panels, const BoxMap& map, int column, int line, int layer,
                              Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(panels)),
      "l"(&map), "r"(column), "r"(line), "r"(layer), "r"(shared_address(&barrier))
      : "memory");
}

/// Groups that only load give registers to those that compute.
template <int kRegisters>
LOCKSTEP_DEVICE void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
LOCKSTEP_DEVICE void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// A value that all lanes have alike. Knowing that, the compiler keeps one copy for the warp.
LOCKSTEP_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

/// A place in some panels, as the tensor cores take it.
class Operand {
 public:
  /// `panel_bytes` matters only to multiply_held_async().
  LOCKSTEP_DEVICE explicit Operand(const void* panel, int panel_bytes = 16)
      : low_((shared_address(panel) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16) {}

  LOCKSTEP_DEVICE Operand operator+(int bytes) const {
    Operand moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  /// Its high half names the permutation, and the distance between eight lines and the next.
  LOCKSTEP_DEVICE uint64_t descriptor() const {
    return uint64_t{1} << 62 | uint64_t{8 * kLineBytes >> 4} << 32 | low_;
  }

 private:
  uint32_t low_;
};

/// A group's products run behind its back. It calls these three around them, with all its threads.
LOCKSTEP_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

LOCKSTEP_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPendingCommits>
LOCKSTEP_DEVICE void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingCommits) : "memory");
}

/// Keeps the compiler from moving any use of the sums across this place.
template <int kCount>
LOCKSTEP_DEVICE void pin(float (&sums)[kCount]) {
  LOCKSTEP_UNROLL
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// The instruction names each register of its sums.
// clang-format off
#define LOCKSTEP_NAMES_4 "%0,%1,%2,%3"
#define LOCKSTEP_NAMES_8 LOCKSTEP_NAMES_4 ",%4,%5,%6,%7"
#define LOCKSTEP_NAMES_16 LOCKSTEP_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define LOCKSTEP_NAMES_24 LOCKSTEP_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define LOCKSTEP_NAMES_32 LOCKSTEP_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define LOCKSTEP_NAMES_48 LOCKSTEP_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define LOCKSTEP_NAMES_64 LOCKSTEP_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LOCKSTEP_NAMES_128 LOCKSTEP_NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87" \
  ",%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108" \
  ",%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define LOCKSTEP_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define LOCKSTEP_SUMS_8(i) LOCKSTEP_SUMS_4(i), LOCKSTEP_SUMS_4(i + 4)
#define LOCKSTEP_SUMS_16(i) LOCKSTEP_SUMS_8(i), LOCKSTEP_SUMS_8(i + 8)
#define LOCKSTEP_SUMS_24(i) LOCKSTEP_SUMS_16(i), LOCKSTEP_SUMS_8(i + 16)
#define LOCKSTEP_SUMS_32(i) LOCKSTEP_SUMS_16(i), LOCKSTEP_SUMS_16(i + 16)
#define LOCKSTEP_SUMS_48(i) LOCKSTEP_SUMS_32(i), LOCKSTEP_SUMS_16(i + 32)
#define LOCKSTEP_SUMS_64(i) LOCKSTEP_SUMS_32(i), LOCKSTEP_SUMS_32(i + 32)
#define LOCKSTEP_SUMS_128(i) LOCKSTEP_SUMS_64(i), LOCKSTEP_SUMS_64(i + 64)

/// sums[64][2 count] += a[64][16] b[2 count][16]^T, in the very step that mma() takes. Each warp has
/// 16 rows, and each four of a lane's sums lie as mma()'s do. Unless it `adds`, it starts from zero.
#define LOCKSTEP_MULTIPLY(count, columns, operands, flag)                                          \
  LOCKSTEP_DEVICE void multiply_async(float (&sums)[count], Operand a, Operand b, bool adds = true) { \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " flag ", 0;"                               \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {"                \
                 LOCKSTEP_NAMES_##count "}, " operands ", adds, 1, 1, 0, 0; }"                     \
                 : LOCKSTEP_SUMS_##count(0)                                                        \
                 : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{adds}));                      \
  }
LOCKSTEP_MULTIPLY(4, 8, "%4, %5", "%6")
LOCKSTEP_MULTIPLY(8, 16, "%8, %9", "%10")
LOCKSTEP_MULTIPLY(16, 32, "%16, %17", "%18")
LOCKSTEP_MULTIPLY(24, 48, "%24, %25", "%26")
LOCKSTEP_MULTIPLY(32, 64, "%32, %33", "%34")
LOCKSTEP_MULTIPLY(48, 96, "%48, %49", "%50")
LOCKSTEP_MULTIPLY(64, 128, "%64, %65", "%66")
LOCKSTEP_MULTIPLY(128, 256, "%128, %129", "%130")

/// Likewise for a b[16][2 count], and an `a` that the lanes hold as for mma().
#define LOCKSTEP_MULTIPLY_HELD(count, columns, operands, flag)                                     \
  LOCKSTEP_DEVICE void multiply_held_async(float (&sums)[count], const uint32_t (&a)[4], Operand b, \
                                           bool adds) {                                            \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " flag ", 0;"                               \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {"                \
                 LOCKSTEP_NAMES_##count "}, " operands ", adds, 1, 1, 1; }"                        \
                 : LOCKSTEP_SUMS_##count(0)                                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{adds})); \
  }
LOCKSTEP_MULTIPLY_HELD(32, 64, "{%32, %33, %34, %35}, %36", "%37")
LOCKSTEP_MULTIPLY_HELD(64, 128, "{%64, %65, %66, %67}, %68", "%69")
// clang-format on

}  // namespace lockstep::gpu
#endif
