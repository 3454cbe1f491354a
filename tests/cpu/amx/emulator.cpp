#include "cpu/amx/emulator.h"

#include <ucontext.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstring>
#include <string_view>
#include <tuple>

namespace lockstep::amx_emulator {
namespace {

constexpr int kRegisters = 8;
constexpr int kRows = 16;
constexpr int kColumns = 16;

// Ends the process as the CPU's exception would.
[[noreturn]] void fault(int signal, std::string_view reason) {
  for (const std::string_view part :
       {std::string_view("AMX emulator: "), reason, std::string_view("\n")})
    std::ignore = ::write(STDERR_FILENO, part.data(), part.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
  ::_exit(1);
}

void require(bool holds, std::string_view reason, int signal = SIGILL) {
  if (!holds) fault(signal, reason);
}

template <typename T>
T take(const uint8_t*& code) {
  T value;
  std::memcpy(&value, code, sizeof value);
  code += sizeof value;
  return value;
}

/// An instruction with a VEX prefix of three bytes, in the map 0F38.
struct Instruction {
  enum Operation {  // The implied prefix, and then the opcode.
    kLoadConfiguration = 0x049,
    kStoreConfiguration = 0x149,
    kZero = 0x349,
    kStore = 0x24B,
    kLoad = 0x34B,
    kDotBfloat16 = 0x25C,
    kDotSignedByUnsigned = 0x25E,
  };

  /// Moves the instruction pointer past it.
  explicit Instruction(gregset_t& cpu) {
    const auto* code = std::bit_cast<const uint8_t*>(cpu[REG_RIP]);
    require(code[0] == 0xC4 && (code[1] & 0x1F) == 2 && (code[2] & 0x84) == 0,
            "an unknown instruction");
    const int extensions = ~code[1] >> 5 & 7;  // R, X and B
    const int mode = code[4] >> 6;
    operation = (code[2] & 3) << 8 | code[3];
    reg = (code[4] >> 3 & 7) | (extensions & 4) << 1;
    rm = (code[4] & 7) | (extensions & 1) << 3;
    vvvv = ~code[2] >> 3 & 15;
    has_memory = mode != 3;
    code += 5;
    if (has_memory) find_memory(cpu, code, mode, extensions);
    cpu[REG_RIP] = std::bit_cast<greg_t>(code);
  }

  uint8_t* row(int number) const { return std::bit_cast<uint8_t*>(base + number * index); }
  /// For those that have no rows, the index is part of the address.
  uint8_t* address() const { return row(1); }

  int operation = 0;
  int reg = 0;
  int rm = 0;
  int vvvv = 0;
  bool has_memory = false;
  bool has_sib = false;
  greg_t base = 0;
  greg_t index = 0;

 private:
  void find_memory(const gregset_t& cpu, const uint8_t*& code, int mode, int extensions) {
    constexpr int kByNumber[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                 REG_R12, REG_R13, REG_R14, REG_R15};
    int base_number = rm;
    has_sib = rm % 8 == 4;
    if (has_sib) {
      const int sib = take<uint8_t>(code);
      const int index_number = (sib >> 3 & 7) | (extensions & 2) << 2;
      if (index_number != 4) index = cpu[kByNumber[index_number]] << (sib >> 6);
      base_number = (sib & 7) | (extensions & 1) << 3;
    }
    if (mode == 0 && base_number % 8 == 5) {
      base = take<int32_t>(code);
      if (!has_sib) base += std::bit_cast<greg_t>(code);
      return;
    }
    base = cpu[kByNumber[base_number]];
    if (mode == 1) base += take<int8_t>(code);
    if (mode == 2) base += take<int32_t>(code);
  }
};

struct Shapes {
  uint8_t palette;
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

using Row = uint32_t[kColumns];

float widen(uint32_t pair, int half) { return std::bit_cast<float>(pair >> 16 * half << 16); }

// The even and the odd elements each have a sum, and only the total of the two meets the old value.
[[gnu::target("fma")]] void dot_bfloat16(Row& sums, const Row& left, const Row* right, int depth) {
  float partial[2][kColumns] = {};
  for (int k = 0; k < depth; ++k) {
    for (int half = 0; half < 2; ++half) {
      for (int n = 0; n < kColumns; ++n)
        partial[half][n] =
            std::fma(widen(left[k], half), widen(right[k][n], half), partial[half][n]);
    }
  }
  for (int n = 0; n < kColumns; ++n)
    sums[n] =
        std::bit_cast<uint32_t>(std::bit_cast<float>(sums[n]) + (partial[0][n] + partial[1][n]));
}

void dot_signed_by_unsigned(Row& sums, const Row& left, const Row* right, int depth) {
  for (int k = 0; k < depth; ++k) {
    for (int shift = 0; shift < 32; shift += 8) {
      for (int n = 0; n < kColumns; ++n)
        sums[n] += static_cast<int8_t>(left[k] >> shift) * (right[k][n] >> shift & 0xFF);
    }
  }
}

std::atomic<bool> is_permitted = false;

/// A thread's registers.
class Unit {
 public:
  void run(const Instruction& instruction) {
    switch (instruction.operation) {
      case Instruction::kLoadConfiguration:
        // Without memory it is tilerelease.
        return configure(instruction.has_memory ? instruction.address() : nullptr);
      case Instruction::kStoreConfiguration:
        require(instruction.has_memory, "sttilecfg without memory");
        std::memcpy(instruction.address(), &shapes_, sizeof shapes_);
        return;
      case Instruction::kZero: return clear(checked(instruction.reg));
      case Instruction::kLoad:
      case Instruction::kStore: return move(instruction);
      case Instruction::kDotBfloat16: return multiply(instruction, dot_bfloat16);
      case Instruction::kDotSignedByUnsigned: return multiply(instruction, dot_signed_by_unsigned);
      default: fault(SIGILL, "an unknown instruction");
    }
  }

  int64_t configurations = 0;

 private:
  void configure(const uint8_t* operand) {
    ++configurations;
    shapes_ = {};
    for (int number = 0; number < kRegisters; ++number) clear(number);
    if (operand == nullptr || operand[0] == 0) return;
    std::memcpy(&shapes_, operand, sizeof shapes_);
    bool is_valid = shapes_.palette == 1 && std::ranges::max(shapes_.reserved) == 0;
    for (int number = 0; number < std::ssize(shapes_.rows); ++number) {
      const int rows = shapes_.rows[number];
      const size_t bytes = shapes_.row_bytes[number];
      is_valid &= rows <= (number < kRegisters ? kRows : 0) && bytes <= sizeof(Row) &&
                  (rows == 0) == (bytes == 0);
    }
    require(is_valid, "an invalid configuration", SIGSEGV);
  }

  int checked(int number) const {
    require(is_permitted, "the process has not asked for the registers");
    require(number < kRegisters && shapes_.rows[number] > 0, "a register that is not configured");
    require(shapes_.row_bytes[number] % 4 == 0, "a row that ends inside a lane");
    return number;
  }

  int columns(int number) const { return shapes_.row_bytes[number] / 4; }
  void clear(int number) { std::memset(data_[number], 0, sizeof data_[number]); }

  void move(const Instruction& instruction) {
    const int number = checked(instruction.reg);
    require(instruction.has_sib, "rows without a stride");
    require(shapes_.start_row < shapes_.rows[number], "a first row past the last");
    for (int row = shapes_.start_row; row < shapes_.rows[number]; ++row) {
      if (instruction.operation == Instruction::kLoad) {
        std::memcpy(data_[number][row], instruction.row(row), shapes_.row_bytes[number]);
      } else {
        std::memcpy(instruction.row(row), data_[number][row], shapes_.row_bytes[number]);
      }
    }
    shapes_.start_row = 0;
  }

  void multiply(const Instruction& instruction, decltype(dot_bfloat16)* dot) {
    const int sums = checked(instruction.reg);
    const int left = checked(instruction.rm);
    const int right = checked(instruction.vvvv);
    require(sums != left && sums != right && left != right, "one register as two operands");
    require(shapes_.rows[sums] == shapes_.rows[left] && columns(sums) == columns(right) &&
                columns(left) == shapes_.rows[right],
            "operands whose shapes do not fit");
    // Round to nearest, and take denormals for 0. The return from the signal restores the mode.
    _mm_setcsr(0x9FC0);
    for (int row = 0; row < shapes_.rows[sums]; ++row)
      dot(data_[sums][row], data_[left][row], data_[right], columns(left));
    shapes_.start_row = 0;
  }

  Shapes shapes_{};
  Row data_[kRegisters][kRows] = {};
};

// With this model a handler's first use of it allocates nothing.
[[gnu::tls_model("initial-exec")]] constinit thread_local Unit unit;

void emulate(int /*signal*/, siginfo_t* /*info*/, void* context) {
  unit.run(Instruction(static_cast<ucontext_t*>(context)->uc_mcontext.gregs));
}

[[gnu::constructor]] void install() {
  struct sigaction action{};
  action.sa_sigaction = emulate;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  ::sigaction(SIGILL, &action, nullptr);
}

}  // namespace

void permit() { is_permitted = true; }
int64_t configurations() { return unit.configurations; }

}  // namespace lockstep::amx_emulator
