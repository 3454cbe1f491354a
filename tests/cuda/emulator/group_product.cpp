#include "cuda/emulator/group_product.h"

#include <cstring>

#include "cuda/emulator/block.h"

namespace lockstep::gpu::emulator {
namespace {

// Eight elements of a line.
void read_vector(uint16_t* to, const PanelPlace& place, int line, int byte) {
  const std::byte* from = permuted(place.start + 128 * line + byte);
  Block::current().check_shared_vector(from, Site::current());
  std::memcpy(to, from, 16);
}

void read_tall(uint16_t (&a)[16][16], const Thread* lanes, size_t index) {
  const GroupProduct& product = lanes->products[index];
  for (int i = 0; i < kLanes; ++i) {
    if (product.held != nullptr) {
      place_held(a, i, lanes[i].products[index].held);
    } else {
      read_vector(&a[i / 2][i % 2 * 8], product.a, lanes->index / kLanes % 4 * 16 + i / 2,
                  i % 2 * 16);
    }
  }
}

void read_narrow(uint16_t (&b)[8][16], const GroupProduct& product, int column) {
  for (int i = 0; i < 16; ++i) {
    if (product.held == nullptr) {
      read_vector(&b[i / 2][i % 2 * 8], product.b, column + i / 2, i % 2 * 16);
      continue;
    }
    uint16_t line[8];
    read_vector(line, product.b, i,
                column / kPanelWidth * product.b.panel_bytes + column % kPanelWidth * 2);
    for (int c = 0; c < 8; ++c) b[c][i] = line[c];
  }
}

void run_product(Thread* lanes, size_t index) {
  const GroupProduct& product = lanes->products[index];
  uint16_t a[16][16];
  read_tall(a, lanes, index);
  for (int column = 0; column < product.columns; column += 8) {
    uint16_t b[8][16];
    read_narrow(b, product, column);
    float* sums[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      sums[i] = lanes[i].products[index].sums + column / 2;
      if (!product.adds) std::fill_n(sums[i], 4, 0.0F);
    }
    take_step(sums, a, b);
  }
}

}  // namespace

void GroupProduct::finish(Thread* lanes) {
  const int end = lanes->committed_products - lanes->as<int>();
  size_t count = 0;
  for (; count < lanes->products.size() && lanes->products[count].commit < end; ++count)
    run_product(lanes, count);
  for (Thread& lane : std::span(lanes, kLanes))
    std::erase_if(lane.products, [&](const GroupProduct& one) { return one.commit < end; });
}

}  // namespace lockstep::gpu::emulator
