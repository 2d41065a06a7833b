#pragma once

// This header gives the thread-safe engine. Add the header of each transport that the engine names.
#include "headrace/engine/engine.hpp"
#include "headrace/engine/queue.hpp"
#include "headrace/headrace.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/engine/impl/calls.hpp"
#endif
