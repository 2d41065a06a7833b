#pragma once

// Nodes, channels and memory. Add the header of each transport that the node names.
#include "headrace/channel/completion_queue.hpp"
#include "headrace/channel/node.hpp"
#include "headrace/core/size.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/channel/calls.hpp"
#include "headrace/memory/calls.hpp"
#endif
