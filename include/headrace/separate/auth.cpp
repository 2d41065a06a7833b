// This part has keys.
#include "headrace/auth/calls.hpp"
