/tmp/wt/lead/csrc/runtime/views.hpp.o: var.cpp \
 vsrc/tiles/integer/rotated.hpp vsrc/formats/quantized/rotation.hpp \
 vsrc/isa/simd.hpp vsrc/isa/bytes.hpp vsrc/runtime/types.hpp \
 vsrc/isa/avx512vnni.hpp vsrc/isa/avx512.hpp vsrc/isa/x86.hpp \
 vsrc/runtime/bands.hpp vsrc/runtime/packing.hpp \
 vsrc/tiles/integer/products.hpp vsrc/tiles/integer/rounding.hpp \
 vsrc/formats/quantized/factors.hpp vsrc/formats/quantized/levels.hpp \
 vsrc/runtime/dispatch.hpp vsrc/runtime/integer_tiles.hpp \
 vsrc/tiles/tile.hpp
