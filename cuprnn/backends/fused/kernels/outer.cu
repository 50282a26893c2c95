// One stage of a layer's work outside its time loop, for all steps at once. Its GEMMs go to cuBLAS.
#include "stores.cuh"

struct Arguments {
  Buffers buffers;
  Index sizes[3];  // rows, sequences, and rows of partial gradients
  Index stage;
  Index first_direction, directions;  // of this launch
  Index blocks;                       // for each member and direction
  Index wide_gradients, accumulate;   // of dw
  double scale;
};

struct Io : BufferIo {
  const Arguments& args;

  INLINE Index size(int which) const { return args.sizes[which]; }
  INLINE Scalar flag(int buffer, Index row, Flag which) const {
    return (start<Word>(buffer)[row] & which) != 0;
  }

  template <bool> INLINE void write_gradient(int buffer, Index at, Scalar value) const {
    void* const dw = start<char>(buffer);
    const Scalar earlier = args.accumulate ? read_either(dw, at, args.wide_gradients) : 0;
    write_either(dw, at, args.wide_gradients, earlier + Scalar(args.scale) * value);
  }

  // The directions are launched in turn, and the second adds to the first.
  template <bool wide> INLINE void write_dx(int buffer, Index at, Scalar value) const {
    direction ? add<wide>(buffer, at, value) : write<wide>(buffer, at, value);
  }
};

CROWDED_KERNEL(outer, THREADS, 2, Arguments) {
  const int blocks = args.blocks, instance = block_index() / blocks, directions = args.directions;
  const Io io = {{args.buffers, instance / directions, instance % directions + int(args.first_direction)},
                 args};
  run_stage(io, args.stage, block_index() % blocks, blocks);
}
