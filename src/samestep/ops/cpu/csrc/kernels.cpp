// The CPU kernels of `--ops tuned`, as one library with a C interface. library.py builds and loads it.

#include "attention.h"
#include "block.h"
#include "linear.h"
#include "nf4.h"
#include "rows.h"
