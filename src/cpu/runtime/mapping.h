#pragma once

#include <cstddef>

namespace lockstep::cpu {

/// Anonymous addresses, backed by huge pages where the system allows. They fault until committed,
/// and take memory only once touched.
class Mapping {
 public:
  explicit Mapping(size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  void commit(size_t offset, size_t bytes);
  void decommit();

 private:
  size_t size_;
  void* reservation_;
  std::byte* data_;
};

}  // namespace lockstep::cpu
