#pragma once

#include <vector>

#include "kernels/product.h"

/// Dense products on Hopper, with the same bits as multiply() gives. They may write the padding of
/// their outputs' rows.
namespace lockstep::gpu {

/// The tiles that are worth a try at that many rows, the largest last. There are none if the device
/// or the product does not suit this kernel.
std::vector<TileShape> hopper_tiles(const Driver& driver, const Product& product, int rows);

/// x must have memory for that many rows.
void multiply_on_hopper(Driver& driver, const Product& product, TileShape tile, int rows);

}  // namespace lockstep::gpu
