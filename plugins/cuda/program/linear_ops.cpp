// Products with a model's matrices, and their adapters.

#include <algorithm>

#include "program/ops.h"

namespace lockstep::gpu {
namespace {

const op::Linear& linear_of(const Op& op) { return std::get<op::Linear>(op.operation); }

// The first ops, as far as they multiply the same input by matrices of one coding.
std::span<const Op> siblings(std::span<const Op> ops) {
  size_t count = 1;
  while (count < lesser<size_t>(ops.size(), Product::kMaxFactors) && ops[count].is<op::Linear>() &&
         ops[count].inputs[0] == ops[0].inputs[0] &&
         linear_of(ops[count]).matrix.coding == linear_of(ops[0]).matrix.coding) {
    ++count;
  }
  return ops.first(count);
}

// Whether the ops start with a gate, an up and their activation, which alone reads the two.
bool is_gated(const Lowering& l, std::span<const Op> ops) {
  if (siblings(ops).size() != 2 || ops.size() < 3) return false;
  if (!ops[2].is<op::GatedSilu, op::GatedGelu>()) return false;
  const auto feeds_it = [&](size_t i) {
    return ops[2].inputs[i] == ops[i].output && !l.outlives(*ops[i].output, ops[2]) &&
           linear_of(ops[i]).adapters.empty();
  };
  return feeds_it(0) && feeds_it(1);
}

Factor factor_of(const Lowering& l, const op::Linear& linear, const Matrix& out) {
  return {.matrix = l.matrix(linear.matrix),
          .bias = l.vector(linear.bias),
          .out = out,
          .depth = static_cast<int>(linear.matrix.shape[1]),
          .lead_rows = linear.matrix.lead_rows};
}

void add_dense(Lowering& l, const Op& first, const std::vector<Factor>& factors, Epilogue epilogue,
               Activation activation = {}) {
  const Rows rows = l.rows(first.inputs[0]);
  DenseProduct dense{{.x = l.input(first),
                      .epilogue = epilogue,
                      .activation = activation,
                      .rows = rows.range(),
                      .coding = linear_of(first).matrix.coding}};
  for (const Factor& factor : factors) {
    if (factor.out.width > 0) dense.product.factors[dense.product.factor_count++] = factor;
  }
  if (dense.product.factor_count == 0) return;
  if (dense.product.coding != Coding::kNone) {
    l.add([=, &driver = l.driver()](const Extent& extent) {
      const int bound = rows.bound(extent);
      dense.run(driver, guess_tile(driver, dense.product, bound), bound);
    });
    return;
  }
  if (l.driver().library() != nullptr) {
    dense.workspace = l.workspace<std::byte>(Library::kWorkspaceBytes);
    for (Matrix& half : std::span(dense.halves).first(epilogue == Epilogue::kGated ? 2 : 0))
      half = l.workspace<float>(l.program().max_rows, factors[0].out.width);
  }
  l.result().products.insert(dense.shape());
  l.add([=, &driver = l.driver(), &tuner = l.tuner()](const Extent& extent) {
    const int bound = rows.bound(extent);
    dense.run(driver, tuner.method(dense, bound), bound);
  });
}

// Two products over the rows that have an adapter: down to its rank, and up onto `out`.
void add_adapters(Lowering& l, const Op& op, const Matrix& out) {
  const std::vector<op::Linear::Adapter>& adapters = linear_of(op).adapters;
  if (adapters.empty() || out.width == 0) return;
  int most_rank = 0;
  for (const auto& adapter : adapters) most_rank = greater<int>(most_rank, adapter.a.shape[0]);
  const Matrix x = l.input(op, 1);
  const Matrix narrow = l.workspace<Bf16>(l.program().max_rows, most_rank);

  // An adapter that leaves this matrix alone has a factor without columns.
  const std::vector<int32_t>& ids = l.result().needs.adapters;
  std::vector<Factor> downs(ids.size());
  std::vector<Factor> ups(ids.size());
  for (const auto& [id, a, b, scale] : adapters) {
    const auto index = std::ranges::find(ids, id) - ids.begin();
    const auto rank = static_cast<int>(a.shape[0]);
    downs[index] = {
        .matrix = l.matrix(a), .out = {narrow.data, narrow.stride, rank}, .depth = x.width};
    ups[index] = {.matrix = l.matrix(b), .out = out, .depth = rank, .scale = scale};
  }

  const Rows rows = l.rows(op.inputs[1]);
  const auto add = [&](const Matrix& in, Epilogue epilogue, const Factor* table, int width) {
    const Product product{.x = in,
                          .epilogue = epilogue,
                          .table = table,
                          .table_width = width,
                          .jobs = &rows.set->adapted};
    l.add([=, &driver = l.driver(), count = static_cast<int>(ids.size())](const Extent& extent) {
      const int tile = adapter_tile(extent);
      multiply(driver, product, tile, most_jobs(rows.bound(extent), count, tile));
    });
  };
  add(x, Epilogue::kBfloat16, l.table(downs), most_rank);
  add(narrow, Epilogue::kAddScaled, l.table(ups), out.width);
}

}  // namespace

size_t lower_fused(Lowering& l, std::span<const Op> ops, const op::Linear& linear) {
  if (is_gated(l, ops)) {
    Factor both = factor_of(l, linear, l.output(ops[2]));
    both.up = l.matrix(linear_of(ops[1]).matrix);
    both.up_lead_rows = linear_of(ops[1]).matrix.lead_rows;
    both.up_bias = l.vector(linear_of(ops[1]).bias);
    add_dense(l, ops[0], {both}, Epilogue::kGated, activation_of(ops[2]));
    return 3;
  }
  ops = siblings(ops);
  std::vector<Factor> factors;
  for (const Op& op : ops) factors.push_back(factor_of(l, linear_of(op), l.output(op)));
  add_dense(l, ops[0], factors, Epilogue::kFloat);
  for (size_t i = 0; i < ops.size(); ++i) add_adapters(l, ops[i], factors[i].out);
  return ops.size();
}

}  // namespace lockstep::gpu
