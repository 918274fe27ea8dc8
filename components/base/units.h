// The quantities that every layer speaks in.
#pragma once

#include <algorithm>
#include <cstdint>

namespace mmgp {

using Bytes = std::uint64_t;

constexpr Bytes KiB = Bytes{1} << 10;
constexpr Bytes MiB = Bytes{1} << 20;
constexpr Bytes GiB = Bytes{1} << 30;
constexpr Bytes kHugePage = 2 * MiB;               // The size of a huge page of RAM.
constexpr Bytes kLargestRequest = Bytes{1} << 60;  // Sums of such sizes do not overflow.

constexpr Bytes round_down(Bytes bytes, Bytes unit) { return bytes / unit * unit; }
constexpr Bytes round_up(Bytes bytes, Bytes unit) { return round_down(bytes + unit - 1, unit); }
constexpr Bytes excess(Bytes bytes, Bytes over) { return bytes > over ? bytes - over : 0; }

// A virtual address. Sizes can be added to it, other addresses cannot.
enum class Address : std::uint64_t {};

constexpr std::uint64_t raw(Address address) { return static_cast<std::uint64_t>(address); }
constexpr Address operator+(Address address, Bytes bytes) { return Address{raw(address) + bytes}; }
constexpr Address operator-(Address address, Bytes bytes) { return Address{raw(address) - bytes}; }
constexpr Bytes operator-(Address high, Address low) { return raw(high) - raw(low); }

// The addresses from `begin` up to, but not including, `end`.
struct Range {
  Address begin{};
  Address end{};

  static constexpr Range of(Address begin, Bytes size) { return {begin, begin + size}; }
  constexpr Bytes size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool contains(Address address) const { return begin <= address && address < end; }
  constexpr bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
  constexpr bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
  constexpr Range clip(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  constexpr bool operator==(Range other) const { return begin == other.begin && end == other.end; }
};

}  // namespace mmgp
