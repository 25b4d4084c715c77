// Argument checks shared by the ops. Each throws InvalidArgument with a message that starts with
// the op's name. This header brings in fmt, which nvcc cannot read: keep it out of kernels.h files.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string_view>

#include <spool/core/error.h>
#include <spool/core/tensor.h>

namespace spool {

/// How fmt prints spool's types inside spool.
template <class T>
struct ToStringFormatter {
  constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  auto format(const T& value, fmt::format_context& context) const {
    // fmt::format_to would instantiate all of fmt in every file that formats one of these types.
    auto out = context.out();
    for (const char character : to_string(value)) *out++ = character;
    return out;
  }
};

}  // namespace spool

template <>
struct fmt::formatter<spool::Shape> : spool::ToStringFormatter<spool::Shape> {};
template <>
struct fmt::formatter<spool::Ints> : spool::ToStringFormatter<spool::Shape> {};
template <>
struct fmt::formatter<spool::DType> : spool::ToStringFormatter<spool::DType> {};
template <>
struct fmt::formatter<spool::Device> : spool::ToStringFormatter<spool::Device> {};

namespace spool::detail {

/// Throws E with the formatted message.
template <class E = InvalidArgument, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fmt::format_string<const Args&...> format,
                                                 const Args&... args) {
  throw E(fmt::format(format, args...));
}

/// `name` is how the message speaks of the argument, such as "the weight".
inline void check_defined(std::string_view op, std::string_view name, const Tensor& x) {
  if (!x.defined()) fail("{}: {} is an unset tensor", op, name);
}

/// x is set and has a real floating dtype.
void check_floating(std::string_view op, std::string_view name, const Tensor& x);
/// x is set and has an integer dtype.
void check_integer(std::string_view op, std::string_view name, const Tensor& x);
/// x is set and on the device of `other`, which is set.
void check_same_device(std::string_view op, std::string_view name, const Tensor& x,
                       std::string_view other_name, const Tensor& other);
/// x is set and has the device and dtype of `other`, which is set.
void check_same_type(std::string_view op, std::string_view name, const Tensor& x,
                     std::string_view other_name, const Tensor& other);
/// No size is negative, and the bytes can be counted in 64 bits.
void check_shape(std::string_view op, const Shape& shape);

/// `axis`, which must be in [-rank, rank), counted from the front.
std::int64_t normalize_axis(std::string_view op, std::int64_t axis, std::int64_t rank);
/// Each of `axes` normalised, in the order given. None may be named twice.
Shape normalize_axes(std::string_view op, const Shape& axes, std::int64_t rank);
/// The shape to which both broadcast.
Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b);
/// Whether `shape` broadcasts to exactly `target`.
bool broadcasts_to(const Shape& shape, const Shape& target);

}  // namespace spool::detail
