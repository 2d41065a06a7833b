#pragma once

// This header gives workers, loaders and batches. Add the header of each transport that the node names.
#include "headrace/feed/loader.hpp"
#include "headrace/feed/permutation.hpp"
#include "headrace/feed/rank.hpp"
#include "headrace/feed/worker.hpp"
#include "headrace/headrace.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/feed/calls.hpp"
#endif
