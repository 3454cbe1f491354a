#include "cpu/cpu_platform.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/os/host.h"
#include "cpu/executable.h"
#include "cpu/layout/coded_panel.h"
#include "cpu/layout/kv_layout.h"
#include "cpu/layout/packing.h"
#include "cpu/scratch_plan.h"
#include "lockstep/plugin/sharing.h"
#include "tensor/floats.h"

namespace lockstep::cpu {
namespace {

// Every call is complete when it returns.
class CpuPlatform : public Platform, public MemorySharing {
 public:
  CpuPlatform(const PlatformOptions& options, PlatformTraits traits)
      : traits_(std::move(traits)), local_size_(options.local_size), team_(options.threads) {}

  PlatformTraits traits() const override { return traits_; }

  std::vector<std::string> kernel_sets() const override {
    std::vector<std::string> names;
    names.reserve(kernel_sets_.size());
    for (const KernelSet& set : kernel_sets_) names.emplace_back(set.name);
    return names;
  }

  void use_kernel_set(const std::string& name) override {
    const auto found = std::ranges::find(kernel_sets_, name, &KernelSet::name);
    if (found == kernel_sets_.end()) fail<InvalidArgument>("this CPU has no kernel set {}", name);
    kernels_ = &*found;
  }

  size_t available_memory() const override { return available_host_memory() / local_size_; }
  Buffer reserve(MemoryTag /*tag*/, size_t bytes) override { return memory_.reserve(bytes); }

  void commit(Location start, size_t bytes) override {
    Mapping& mapping = memory_.mapping(start.buffer);
    mapping.commit(start.offset, bytes);
    mapping.populate(start.offset, bytes, team_);
  }

  bool can_share() const override { return Mapping::can_share(); }
  void share(Buffer buffer, const SharedFile& file) override {
    memory_.mapping(buffer).share(file);
  }

  void decommit(Buffer buffer) override { memory_.mapping(buffer).decommit(); }
  void release(Buffer buffer) noexcept override { memory_.release(buffer); }

  void copy(Location destination, Location source, size_t bytes) override {
    std::memcpy(memory_.address(destination), memory_.address(source), bytes);
  }

  void upload(Location destination, std::span<const std::byte> source) override {
    std::ranges::copy(source, memory_.address(destination));
  }

  void download(std::span<std::byte> destination, Location source) override {
    std::copy_n(memory_.address(source), destination.size(), destination.data());
  }

  void copy_in(Location destination, const TensorView& source) override {
    copy_in_parallel(memory_.address(destination), host_bytes(source).data(), source.nbytes());
  }

  void copy_out(const TensorView& destination, Location source) override {
    copy_in_parallel(host_bytes(destination).data(), memory_.address(source), destination.nbytes());
  }

  size_t weight_bytes(Dtype dtype, const Shape& shape) const override {
    return packed_bytes(dtype, shape);
  }

  size_t coded_bytes(const Weight& weight) const override {
    return panel_count(weight.shape[0]) * CodedLayout(weight.coding, weight.shape[1]).bytes();
  }

  size_t kv_block_bytes(const KvShape& shape) const override {
    return shape.heads * KvLayout(shape).head_bytes();
  }

  void write_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    if (weight.coding != Coding::kNone) return write_cells(weight, box, values);
    check_box(Box::whole(weight.shape), box, values);
    check_invariant(weight.dtype != Dtype::kI8 || box.extent[1] == weight.shape[1],
                    "an int8 matrix is written in whole rows");
    host_bytes(values);  // Throws for a tensor on a device.
    std::byte* storage = memory_.address(weight.location);
    if (is_team_loading_ || weight.shape.ndim() == 1) return pack(storage, weight, box, values);
    // A task is the box's part of one panel.
    const Range rows{box.offset[0], box.offset[0] + box.extent[0]};
    const int64_t first_panel = rows.begin / kPanelWidth;
    team_.run([&](ThreadTeam::Member& member) {
      member.for_each(panel_count(rows.end) - first_panel, [&](int64_t task) {
        const int64_t panel_start = (first_panel + task) * kPanelWidth;
        const int64_t start = std::max(panel_start, rows.begin) - rows.begin;
        const int64_t count = std::min(panel_start + kPanelWidth, rows.end) - rows.begin - start;
        pack(storage, weight, box.narrow(0, start, count), values.narrow(0, start, count));
      });
    });
  }

  void write_codes(const Weight& weight, const Box& box, const CodedValues& coded) override {
    check_invariant(coded.shape() == box.extent, "a box has the shape of its codes");
    check_blocks(weight, box);
    pack_codes(memory_.address(weight.location), weight, box, coded);
  }

  void read_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    check_box(Box::whole(weight.shape), box, values);
    unpack(memory_.address(weight.location), weight, box, values);
  }

  void run_loaders(const std::function<void()>& loader) override {
    is_team_loading_ = true;
    team_.run([&](ThreadTeam::Member& /*member*/) { loader(); });
    is_team_loading_ = false;
  }

  size_t scratch_bytes(const Program& program, bool eager) const override {
    return plan_scratch(program, group_ops(program, eager)).bytes;
  }

  std::unique_ptr<Executable> compile(const Program& program,
                                      const CompileOptions& options) override {
    return cpu::compile(program, options, *kernels_, memory_, team_);
  }

  void synchronize() override {}

 private:
  // A task is one cell, which stays in the cache from its largest value to its codes.
  void write_cells(const Weight& weight, const Box& box, const TensorView& values) {
    check_box(box, box, values);
    check_blocks(weight, box);
    host_bytes(values);
    const int64_t across = ceil_div(box.extent[1], kCellSide);
    const int64_t cells = ceil_div(box.extent[0], kCellSide) * across;
    const auto write = [&](int64_t index) {
      const Shape corner{box.offset[0] + index / across * kCellSide,
                         box.offset[1] + index % across * kCellSide};
      const Box cell = *intersect(box, {corner, {kCellSide, kCellSide}});
      pack(memory_.address(weight.location), weight, cell, slice(values, cell.relative_to(box)));
    };
    if (!is_team_loading_)
      return team_.run([&](ThreadTeam::Member& member) { member.for_each(cells, write); });
    for (int64_t index = 0; index < cells; ++index) write(index);
  }

  void copy_in_parallel(std::byte* destination, const std::byte* source, size_t bytes) {
    constexpr size_t kPiece = 64 << 10;
    team_.run([&](ThreadTeam::Member& member) {
      member.for_each(ceil_div(bytes, kPiece), [&](int64_t piece) {
        const size_t start = piece * kPiece;
        std::copy_n(source + start, std::min(kPiece, bytes - start), destination + start);
      });
    });
  }

  static void check_blocks(const Weight& weight, const Box& box) {
    const int64_t length = block_columns(weight.coding);
    const int64_t end = box.offset[1] + box.extent[1];
    const bool starts_block = (box.offset[0] + weight.lead_rows) % block_rows(weight.coding) == 0 &&
                              box.offset[1] >= 0 && box.offset[1] % length == 0;
    const bool ends_block = end == weight.shape[1] || (end < weight.shape[1] && end % length == 0);
    check_invariant(starts_block && ends_block, "a coded matrix is written in whole blocks");
  }

  static void check_box(const Box& bounds, const Box& box, const TensorView& values) {
    const bool fits = values.shape == box.extent && box.extent.ndim() == bounds.extent.ndim() &&
                      (box.numel() == 0 || intersect(box, bounds) == box);
    check_invariant(fits, "a box lies inside its weight and has the shape of its values");
    if (!is_floating(values.dtype)) {
      fail<InvalidArgument>("a weight cannot be {}", to_string(values.dtype));
    }
  }

  PlatformTraits traits_;
  int local_size_;
  std::vector<KernelSet> kernel_sets_ = available_kernel_sets();
  const KernelSet* kernels_ = &kernel_sets_.back();
  Memory memory_;
  ThreadTeam team_;
  bool is_team_loading_ = false;
};

}  // namespace

std::unique_ptr<Platform> make_platform(const PlatformOptions& options, PlatformTraits traits) {
  return std::make_unique<CpuPlatform>(options, std::move(traits));
}

}  // namespace lockstep::cpu
