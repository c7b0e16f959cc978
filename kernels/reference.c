#include "kernels/copy.h"
