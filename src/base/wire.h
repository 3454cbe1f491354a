#pragma once

#include <boost/pfr/core.hpp>

#include <bit>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "base/error.h"

/// The encoding of messages between ranks of one build. Numbers are little-endian, and a string or
/// list is a u64 length and its items. A plain struct is its members in order, and needs no code. A
/// class, or a struct with members that stay in their process, names what travels beside its
/// definition:
///
///     void wire_fields(auto& archive, Parcel& parcel) { archive(parcel.serial, parcel.content); }
namespace lockstep::wire {

static_assert(std::endian::native == std::endian::little);

template <typename T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

/// Passes the members of a struct to a Writer or a Reader.
template <typename Archive, typename T>
void visit_members(Archive& archive, T& value) {
  if constexpr (requires { wire_fields(archive, value); }) {
    wire_fields(archive, value);
  } else {
    static_assert(std::is_aggregate_v<T>, "only a plain struct can travel without wire_fields()");
    boost::pfr::for_each_field(value, [&](auto& member) { archive(member); });
  }
}

class Writer {
 public:
  template <typename... Ts>
  void operator()(const Ts&... values) {
    (put(values), ...);
  }

  std::string take() { return std::move(bytes_); }

 private:
  template <typename T>
  void put(const T& value) {
    if constexpr (Scalar<T>) {
      put_bytes(&value, sizeof value);
    } else if constexpr (!std::is_empty_v<T>) {
      visit_members(*this, const_cast<T&>(value));
    }
  }

  void put(const std::string& text) {
    put(uint64_t{text.size()});
    bytes_ += text;
  }

  template <typename T>
  void put(const std::vector<T>& items) {
    put(uint64_t{items.size()});
    if constexpr (Scalar<T>) {
      put_bytes(items.data(), items.size() * sizeof(T));
    } else {
      for (const T& item : items) put(item);
    }
  }

  template <typename K, typename V>
  void put(const std::map<K, V>& entries) {
    put(uint64_t{entries.size()});
    for (const auto& [key, value] : entries) (*this)(key, value);
  }

  template <typename T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }

  template <typename... Ts>
  void put(const std::variant<Ts...>& value) {
    put(static_cast<uint8_t>(value.index()));
    std::visit([this](const auto& held) { this->put(held); }, value);
  }

  void put_bytes(const void* data, size_t size) {
    if (size > 0) bytes_.append(static_cast<const char*>(data), size);
  }

  std::string bytes_;
};

/// Throws Error rather than read past the message's end.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <typename... Ts>
  void operator()(Ts&... values) {
    (get(values), ...);
  }

  bool done() const { return rest_.empty(); }

 private:
  template <typename T>
  void get(T& value) {
    if constexpr (Scalar<T>) {
      get_bytes(&value, sizeof value);
    } else if constexpr (!std::is_empty_v<T>) {
      visit_members(*this, value);
    }
  }

  void get(bool& value) { value = read<uint8_t>() != 0; }

  void get(std::string& text) {
    text.resize(read_length());
    get_bytes(text.data(), text.size());
  }

  template <typename T>
  void get(std::vector<T>& items) {
    items.resize(read_length());
    if constexpr (Scalar<T>) {
      get_bytes(items.data(), items.size() * sizeof(T));
    } else {
      for (T& item : items) get(item);
    }
  }

  template <typename K, typename V>
  void get(std::map<K, V>& entries) {
    entries.clear();
    for (size_t left = read_length(); left > 0; --left) {
      K key = read<K>();
      get(entries[std::move(key)]);
    }
  }

  template <typename T>
  void get(std::optional<T>& value) {
    value.reset();
    if (read<bool>()) get(value.emplace());
  }

  template <typename... Ts>
  void get(std::variant<Ts...>& value) {
    const size_t index = read<uint8_t>();
    if (index >= sizeof...(Ts)) fail("a message has the unknown kind {}", index);
    size_t candidate = 0;
    ((candidate++ == index ? get(value.template emplace<Ts>()) : void()), ...);
  }

  template <typename T>
  T read() {
    T value{};
    get(value);
    return value;
  }

  // Every item takes a byte at least, which bounds what a damaged length can allocate.
  size_t read_length() {
    const auto length = read<uint64_t>();
    require(length);
    return length;
  }

  void get_bytes(void* data, size_t size) {
    require(size);
    if (size > 0) std::memcpy(data, rest_.data(), size);
    rest_.remove_prefix(size);
  }

  void require(size_t size) const {
    if (size > rest_.size()) fail("a message ends {} bytes early", size - rest_.size());
  }

  std::string_view rest_;
};

template <typename T>
std::string encode(const T& value) {
  Writer writer;
  writer(value);
  return writer.take();
}

template <typename T>
T decode(std::string_view bytes) {
  Reader reader(bytes);
  T value{};
  reader(value);
  if (!reader.done()) fail("a message is longer than its content");
  return value;
}

}  // namespace lockstep::wire
