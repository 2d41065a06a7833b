// Fabric, on the provider that the environment chooses.
#include "fabric/harness/site.hpp"

test::Backend test::backend() { return fabric_backend(); }
