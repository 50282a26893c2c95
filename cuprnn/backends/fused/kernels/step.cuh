// What the kernels for one step of inference share. They read the weights where they lie.
#pragma once

#include "cell.cuh"
#include "hash.cuh"
#include "states.cuh"

constexpr int THREADS = 128, MOST_LAYERS = SET_MOST_LAYERS;

struct Arguments {
  const Real* x;  // (B, I)
  Real* y;        // (B, OUTPUTS)
  Noise noise;
  States states;  // `first` and `last` are the same if `in_place`
  Index sequences, in_place;
  Index first_layer, end_layer, layers;  // those of this launch, and how many the stack has
  Index is_aligned;                      // x, h and every matrix start at multiples of 16 bytes
  Real* spare;      // (L, B, OUTPUTS) if `in_place`: the first layer's new h, and the others' old h
  Real* operands;   // (2, B, OPERAND_BLOCKS, PITCH) for a GEMM of anything but h
  Index* arrivals;  // (1,) counts the blocks that ever reached a barrier
  const char* weights;
  Index sources[MOST_LAYERS][SOURCES];
  Index feed_offsets[MOST_LAYERS][FEEDS];  // of each feed's matrix in `weights`, in bytes
};

struct Step {
  INLINE bool exists() const { return true; }
};

// What the cell sees of WIDTH units of one sequence in one layer, but for the products.
template <bool IS_FIRST> struct StepIo {
  const Arguments& args;
  const int layer, sequence, unit;
  const bool busy;       // idle threads still come to the barriers
  const bool is_writer;  // one of the threads that compute the same
  const Parameters parameters = {{args.weights}, args.sources[layer]};
  const float zoneout = args.noise.zoneout;
  const Step before = {}, after = {};
  bool has_begun = false;

  INLINE Index at(int level, int width = OUTPUTS) const {
    return (level * args.sequences + sequence) * width;
  }
  INLINE bool is_real(int u, int width) const { return busy && unit + u < width; }
  INLINE bool writes(int u, int width) const { return is_real(u, width) && is_writer; }

  // In place, a layer's h may be overwritten only once all have read it. This way that takes no barrier.
  INLINE const Real* old_h() const {
    const Real* const all =
        args.in_place && layer ? args.spare : static_cast<const Real*>(args.states.first[0]);
    return all ? all + at(layer) : nullptr;
  }

  INLINE Real* new_h(int level) const {
    return (args.in_place && !level ? args.spare : static_cast<Real*>(args.states.last[0])) + at(level);
  }

  INLINE const Real* x() const { return IS_FIRST ? args.x + Index(sequence) * INPUTS : new_h(layer - 1); }
  static INLINE MatrixBlock feed(int slot) { return IS_FIRST ? first_feed(slot) : later_feed(slot); }
  INLINE const char* feed_matrix(int slot) const { return args.weights + args.feed_offsets[layer][slot]; }

  // A feed without depth is some columns of x.
  INLINE Units part_of_x(const MatrixBlock& block) const {
    return for_units(
        [&](int u) { return is_real(u, block.width) ? widen(x()[block.offset + unit + u]) : 0; });
  }

  INLINE Units vector(int number) const {
    return for_units([&](int u) { return Cell::vector(parameters, number, unit + u); });
  }

  INLINE Units uniform(const Step&, int purpose, int first_column) const {
    const Word row = args.noise.of_row(args.noise.key(0, layer), 0, purpose, 0, sequence);
    return for_units([&](int u) { return Noise::uniform(row, first_column + unit + u); });
  }

  // A step takes two iterations: the first only sends, and the second begins nothing.
  INLINE bool ends_step() const { return has_begun; }
  INLINE bool begins_step() const { return !has_begun; }
  template <int> INLINE Units real_part(const Units& a) const { return a; }
  template <int, int, int> INLINE void show(const Units&) const {}

  // `io` is this, with the products.
  template <class Io> INLINE void run(Io& io) {
    Blocks<CARRIED> carried;
    EACH(block, STATE_BLOCKS) {
      const StateBlock own = state_block(block);
      carried[block] = for_units([&](int u) {
        if (!is_real(u, own.width)) return 0.0f;
        if (own.state) return args.states.read(own.state, at(layer, own.state_width) + own.start + unit + u);
        const int column = own.start + unit + u;
        return old_h() ? args.states.refined(widen(old_h()[column]), at(layer) + column) : 0.0f;
      });
    }
    Cell::iterate(io, carried);
    has_begun = true;
    Cell::iterate(io, carried);
    sync_warp();  // every lane has read what one is about to overwrite
    EACH(block, STATE_BLOCKS) {
      const StateBlock own = state_block(block);
      EACH(u, WIDTH) {
        if (!writes(u, own.width)) continue;
        const int column = own.start + unit + u;
        if (own.state) args.states.write(own.state, at(layer, own.state_width) + column, carried[block][u]);
        else assign(new_h(layer)[column], carried[block][u]);
        if (!own.state) args.states.write_exact(at(layer) + column, carried[block][u]);
        if (!own.state && layer == args.layers - 1) assign(args.y[at(0) + column], carried[block][u]);
      }
    }
  }
};
