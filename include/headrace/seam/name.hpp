#pragma once

namespace headrace::detail {

/// The types that users name in `Node<...>` derive from this.
struct TransportName {};

/// Gives a name its `capabilities` and its `Driver`. The library's transports specialise this, so that their
/// names hold nothing and need no vendor's header.
template <class Name>
struct Backend : Name {};

}  // namespace headrace::detail
