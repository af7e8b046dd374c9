// The table of weight formats.
#pragma once

#include "formats/floats.hpp"
#include "formats/int8.hpp"
#include "runtime/dispatch.hpp"

namespace xplinear {
namespace {

using Formats = Table<FormatCode, FormatInfo, Floats<Type::f32>, Floats<Type::f64>,
                      Floats<Type::f16>, Floats<Type::bf16>, Int8>;

// The format of panels that were staged as T.
template <class T>
constexpr FormatCode kFormatOf = Formats::code_of<Floats<kTypeOf<T>>>();

}  // namespace
}  // namespace xplinear
