// This part has workers and loaders.
#include "headrace/feed/calls.hpp"
