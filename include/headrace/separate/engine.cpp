// This part has the engine.
#include "headrace/engine/impl/calls.hpp"
