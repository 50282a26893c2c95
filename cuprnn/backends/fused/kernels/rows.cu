// Rows on their way into, between and out of the layers: packing and padding, masks, merging the directions,
// dropout, given values, and adding up an ensemble's members. Also a pass's tables, flags and joined weights.
#include "batch.cuh"
#include "hash.cuh"
#include "real.cuh"

constexpr int THREADS = 256, CHUNK = 8, UPLOADED = 256, JOINED = 32;
enum Merge { CONCAT, SUM, MEAN, MUL };

// (E, N, pitch); or in the caller's order (E, T, B, pitch), or (B, pitch) for all steps.
enum Order { PACKED, PADDED, BY_SEQUENCE };

struct Rows {
  Real* values;
  Index pitch;
  Index stride;  // bytes from member to member
  Index order;
};

// Forward it joins `split`, whose directions lie `split_pitch` apart, into `joined`. Backward it
// takes the gradient the other way. The target's spare columns, padding and masked steps become zeros.
struct Arguments {
  Batch batch;
  Noise noise;
  Rows source, target;  // there may be no target
  Rows factors;         // backward, for MUL: the split y
  Index backward, merge, directions, width, split_pitch;
  Index first_column;       // of `joined` in the target
  Index members, summed;    // members of the target, and how many of the source's add up to each
  Index first_step, steps;  // those to do, of the caller's T
  Index lanes;              // threads for a row
  Index drops, layer;       // dropout on this layer's output
  const bool* mask;         // (E, T, B), or null
  const bool* reset;        // likewise
  Index mask_stride, reset_stride;
  Word* flags;  // (E, flag_directions, N) made of those two, or null
  Index flag_directions, reversed;
};

using Chunk = Vector<Scalar, CHUNK>;
using StoredChunk = Vector<Real, CHUNK>;

// Beyond `count` it gives zeros.
template <class Stored> INLINE Chunk load_chunk(const Stored* source, int count) {
  Chunk chunk;
  if (count >= CHUNK && Index(source) % 16 == 0) {
    const auto stored = load<Vector<Stored, CHUNK>>(source);
    EACH(i, CHUNK) chunk[i] = widen(stored[i]);
  } else {
    EACH(i, CHUNK) chunk[i] = i < count ? widen(source[i]) : 0;
  }
  return chunk;
}

INLINE void store_chunk(Real* target, int count, const Chunk& chunk) {
  StoredChunk stored;
  EACH(i, CHUNK) assign(stored[i], chunk[i]);
  if (count >= CHUNK && Index(target) % 16 == 0) return store(target, stored);
  EACH(i, CHUNK)
    if (i < count) target[i] = stored[i];
}

// One step of one sequence of one member.
struct Token {
  const Arguments& args;
  const int member, time, sequence;
  const int caller = args.batch.caller(sequence), length = args.batch.length(sequence);
  const Index position = Index(time) * args.batch.sequences + caller;
  const Index row = time < length ? args.batch.first_row(time) + sequence : -1;
  const bool live = row >= 0 && (!args.mask || args.mask[member * args.mask_stride + position]);
  const int width = args.width, split_pitch = args.split_pitch;
  const Word noise_row =
      args.drops ? args.noise.of_row(args.noise.key(member, args.layer), 0, DROPOUT, time, caller) : 0;

  INLINE Real* in(const Rows& rows, int of_member) const {
    return (Real*)((char*)rows.values + of_member * rows.stride) + (rows.order == PACKED   ? row
                                                                    : rows.order == PADDED ? position
                                                                                           : caller) *
                                                                       rows.pitch;
  }

  INLINE Chunk read(const Rows& rows, int column, int count) const {
    if (!live) return {};
    Chunk total = load_chunk(in(rows, member) + column, count);
    for (int other = 1; other < args.summed; other++) {
      const Chunk part = load_chunk(in(rows, other) + column, count);
      EACH(i, CHUNK) total[i] += part[i];
    }
    return total;
  }

  INLINE void drop(Chunk& chunk, int column) const {
    if (!args.drops) return;
    const Scalar scale = args.noise.dropout_scale;
    EACH(i, CHUNK) chunk[i] = args.noise.hits(noise_row, DROPOUT, column + i) ? 0 : chunk[i] * scale;
  }

  INLINE void join(int direction, int unit) const {
    const int count = width - unit, column = direction * width + unit;
    Chunk chunk = read(args.source, direction * split_pitch + unit, count);
    if (args.merge != CONCAT) {
      const Chunk second = read(args.source, split_pitch + unit, count);
      const Scalar share = args.merge == MEAN ? 0.5f : 1;
      EACH(i, CHUNK)
        chunk[i] = args.merge == MUL ? chunk[i] * second[i] : share * chunk[i] + share * second[i];
    }
    drop(chunk, column);
    Real* const target = in(args.target, member) + args.first_column;
    store_chunk(target + column, count, chunk);
    if (count <= CHUNK && (args.merge != CONCAT || direction == args.directions - 1))
      store_chunk(target + column + count, args.target.pitch - args.first_column - column - count, {});
  }

  INLINE void split(int direction, int unit) const {
    const int column = args.merge == CONCAT ? direction * width + unit : unit;
    Chunk chunk = read(args.source, column, width - unit);
    drop(chunk, column);
    if (args.merge == MEAN)
      EACH(i, CHUNK) chunk[i] *= 0.5f;
    if (args.merge == MUL) {
      const Chunk other = read(args.factors, (1 - direction) * split_pitch + unit, width - unit);
      EACH(i, CHUNK) chunk[i] *= other[i];
    }
    store_chunk(in(args.target, member) + direction * split_pitch + unit, split_pitch - unit, chunk);
  }

  // A cut before step t restarts the forward direction at t, and the reverse one at t − 1.
  INLINE void write_flags() const {
    for (int direction = 0; direction < args.flag_directions; direction++) {
      const int ahead = direction || args.reversed;
      const bool restarts = args.reset && time + ahead < length &&
                            args.reset[member * args.reset_stride + position + ahead * args.batch.sequences];
      args.flags[(member * args.flag_directions + direction) * args.batch.capacity + row] =
          (live ? UNMASKED : 0) | (restarts ? RESTARTS : 0);
    }
  }
};

CROWDED_KERNEL(move_rows, THREADS, 4, Arguments) {
  admit_next_kernel();
  const int lanes = args.lanes, lane = thread_index() % lanes, tokens = THREADS / lanes;
  const Index per_member = args.steps * args.batch.sequences;
  const int directions = args.backward || args.merge == CONCAT ? args.directions : 1;
  for (Index i = Index(block_index()) * tokens + thread_index() / lanes; i < args.members * per_member;
       i += Index(block_count()) * tokens) {
    const Index member = args.members > 1 ? i / per_member : 0, within = i - member * per_member;
    const Index step = within / args.batch.sequences;
    const Token token = {args, int(member), int(args.first_step + step),
                         int(within - step * args.batch.sequences)};
    if (args.flags && lane == 0 && token.row >= 0) token.write_flags();
    if (!args.target.values || (token.row < 0 && args.target.order == PACKED)) continue;
    for (int direction = 0; direction < directions; direction++)
      for (int unit = lane * CHUNK; unit < token.width; unit += lanes * CHUNK)
        args.backward ? token.split(direction, unit) : token.join(direction, unit);
  }
}

// A given value's gradient is the sum of some columns of dx, over a sequence's rows or over all.
struct GivenSum {
  Batch batch;
  Rows source;     // from the first of those columns on
  Scalar* target;  // (E, L·D, B or 1, width), from the layer on. A second direction gets zeros
  Index direction_stride, member_stride;  // in bytes
  Index width, is_shared, members, directions;
  Index lanes;  // the columns that a block takes at once
};

KERNEL(sum_given, THREADS, GivenSum) {
  Scalar* const shares = shared_memory<Scalar[THREADS]>();
  const int thread = thread_index(), lanes = args.lanes, strips = ceil_div(args.width, lanes);
  const Index sums = args.is_shared ? 1 : args.batch.sequences;
  for (Index i = block_index(); i < args.members * sums * strips; i += block_count()) {
    const int column = i % strips * lanes + thread % lanes, sequence = i / strips % sums;
    const Index member = i / strips / sums;
    const Real* const first = (Real*)((char*)args.source.values + member * args.source.stride) + column;
    const int count = args.is_shared ? args.batch.first_row(args.batch.steps) : args.batch.length(sequence);
    Scalar sum = 0;
#pragma unroll 8
    for (int at = column < args.width ? thread / lanes : count; at < count; at += THREADS / lanes)
      sum += widen(first[(args.is_shared ? at : args.batch.first_row(at) + sequence) * args.source.pitch]);
    shares[thread] = sum;
    for (int half = THREADS / 2; half >= lanes; half /= 2) {
      sync_block();
      if (thread < half) shares[thread] = sum += shares[thread + half];
    }
    sync_block();
    const Index place = (args.is_shared ? 0 : args.batch.caller(sequence)) * args.width + column;
    char* const own = (char*)(args.target + place) + member * args.member_stride;
    for (int direction = 0; thread < lanes && column < args.width && direction < args.directions; direction++)
      store<Scalar>(own + direction * args.direction_stride, direction ? 0 : sum);
  }
}

// Lengths that travel as a launch's arguments need no host memory afterwards, also in a captured graph.
struct Upload {
  int* lengths;  // these three are those of `Batch`
  int* callers;
  int* offsets;
  Index first, count, steps;  // the sequences of this launch, and the longest length of all
  int own_lengths[UPLOADED], own_callers[UPLOADED];
};

// Each launch adds its sequences' rows to the offsets.
KERNEL(upload, THREADS, Upload) {
  admit_next_kernel();
  const int start = block_index() * THREADS + thread_index();
  if (start < args.count) {
    args.lengths[args.first + start] = args.own_lengths[start];
    args.callers[args.first + start] = args.own_callers[start];
  }
  for (Index time = start; time <= args.steps; time += block_count() * THREADS) {
    int rows = args.first ? args.offsets[time] : 0;
    for (int i = 0; i < int(args.count); i++) rows += at_most(args.own_lengths[i], int(time));
    args.offsets[time] = rows;
  }
}

struct JoinedPart {
  const void* values;  // (E, count)
  Index start, count;
};

// Parameters that lie apart, or are float32 although `Real` is a half type, become one vector.
struct Join {
  Real* target;  // (E, size)
  Index size, members, is_wide;
  JoinedPart parts[JOINED];
};

KERNEL(join, THREADS, Join) {
  admit_next_kernel();
  for (int number = 0; number < JOINED; number++) {
    const JoinedPart part = args.parts[number];
    const Index chunks = (part.count + CHUNK - 1) / CHUNK;
    for (Index i = Index(block_index()) * THREADS + thread_index(); i < args.members * chunks;
         i += Index(block_count()) * THREADS) {
      const Index member = args.members > 1 ? i / chunks : 0, at = (i - member * chunks) * CHUNK;
      const int count = part.count - at < CHUNK ? int(part.count - at) : CHUNK;
      const Index first = member * part.count + at;
      store_chunk(args.target + member * args.size + part.start + at, count,
                  args.is_wide ? load_chunk(static_cast<const Scalar*>(part.values) + first, count)
                               : load_chunk(static_cast<const Real*>(part.values) + first, count));
    }
  }
}

// A truncated gradient passes only through each sequence's last `steps` unmasked steps.
struct Truncation {
  Batch batch;
  const Word* flags;  // (E, N) forward's, or null
  Word* window;       // (E, N) the same within those steps, and 0 before them
  bool* whole;        // (E, B) whether the sequence has no more
  Index members, steps, reversed;
};

KERNEL(truncate_flags, THREADS, Truncation) {
  const Batch& batch = args.batch;
  for (Index i = Index(block_index()) * THREADS + thread_index(); i < args.members * batch.sequences;
       i += Index(block_count()) * THREADS) {
    const int sequence = i % batch.sequences, length = batch.length(sequence);
    const Index first = i / batch.sequences * batch.capacity + sequence;
    int counted = 0;
    // From the end, with a chunk of loads under way at once.
    for (int done = 0; done < length; done += CHUNK) {
      Index rows[CHUNK];
      Word flags[CHUNK];
      EACH(k, CHUNK) {
        const int back = done + k < length ? done + k : length - 1;
        rows[k] = first + batch.first_row(args.reversed ? back : length - 1 - back);
        flags[k] = args.flags ? args.flags[rows[k]] : UNMASKED;
      }
      EACH(k, CHUNK)
        if (done + k < length) {
          counted += flags[k] & UNMASKED;
          args.window[rows[k]] = counted <= args.steps ? flags[k] : 0;
        }
    }
    args.whole[i] = counted <= args.steps;
  }
}
