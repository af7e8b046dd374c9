// From choices made at run time to types. A choice that is not listed stops the program: the
// bindings have refused it long before.
#pragma once

#include <type_traits>

#include "runtime/types.hpp"

namespace xplinear {
namespace {

// Calls `use` with a type whose `value` is `choice`.
template <auto First, auto... Others, class Use>
XPLINEAR_INLINE void with_constant(decltype(First) choice, Use use) {
  if (choice == First) return use(std::integral_constant<decltype(First), First>{});
  if constexpr (sizeof...(Others) > 0)
    with_constant<Others...>(choice, use);
  else
    __builtin_trap();
}

// Records that are types. An entry's code is its position, and its `info` describes it.
template <class Code, class Info, class... Entries>
struct Table {
  static constexpr int count = sizeof...(Entries);
  static constexpr Info infos[] = {Entries::info...};

  static const Info& info(Code code) { return infos[static_cast<int>(code)]; }

  template <class Entry>
  static constexpr Code code_of() {
    static_assert((std::is_same_v<Entry, Entries> || ...), "the entry is not in the table");
    constexpr bool matches[] = {std::is_same_v<Entry, Entries>...};
    int position = 0;
    while (!matches[position]) ++position;
    return static_cast<Code>(position);
  }

  // Calls `use` with an object of the entry's type.
  template <class Use>
  static XPLINEAR_INLINE void with(Code code, Use use) {
    if (!((code == code_of<Entries>() && (use(Entries{}), true)) || ...)) __builtin_trap();
  }
};

}  // namespace
}  // namespace xplinear
