#pragma once

// Programs include `BatchId` and `BatchError` by this path.
#include "headrace/feed/types/batch_id.hpp"
