#include "program/dense_product.h"

#include "kernels/hopper_product.h"
#include "kernels/rowwise.h"

namespace lockstep::gpu {

DenseProduct::Shape DenseProduct::shape() const {
  Shape result{product.x.width, product.epilogue == Epilogue::kGated};
  for (const Factor& factor : std::span(product.factors, product.factor_count)) {
    result.matrices.emplace_back(factor.out.width, factor.bias != nullptr);
    if (result.is_gated) result.matrices.emplace_back(factor.out.width, factor.up_bias != nullptr);
  }
  return result;
}

Library::Operands DenseProduct::operands(size_t matrix) const {
  const Bf16* x = product.x.row<Bf16>(0);
  if (product.epilogue != Epilogue::kGated) {
    const Factor& factor = product.factors[matrix];
    return {x, factor.matrix, factor.bias, factor.out.row<float>(0), workspace};
  }
  const Factor& both = product.factors[0];
  return {x, matrix == 0 ? both.matrix : both.up, matrix == 0 ? both.bias : both.up_bias,
          halves[matrix].row<float>(0), workspace};
}

void DenseProduct::run(Driver& driver, const Method& method, int rows) const {
  if (const int* tile = std::get_if<int>(&method))
    return multiply(driver, product, *tile, ceil_div(rows, kTiles[*tile].rows));
  if (const auto* tile = std::get_if<TileShape>(&method))
    return multiply_on_hopper(driver, product, *tile, rows);
  const auto& algorithms = std::get<Algorithms>(method);
  const Shape sizes = shape();
  for (size_t i = 0; i < algorithms.size(); ++i) {
    if (!driver.library()->multiply(sizes.problem(i, rows), algorithms[i], operands(i)))
      throw EngineError("cuBLASLt refused a product that it had run at the start");
  }
  if (!sizes.is_gated) return;
  const Matrix& out = product.factors[0].out;
  map_elements(
      driver,
      {product.rows, Elementwise::Kind::kGated, halves[0], halves[1], out, 1, product.activation},
      rows);
}

}  // namespace lockstep::gpu
