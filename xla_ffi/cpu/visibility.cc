#include "cpu/visibility.h"

namespace jaxflash::cpu {
namespace {

// Fewer blind rows than this cost less to multiply than the short blocks that skipping them would leave.
constexpr int64_t kShortestGap = 8;

int64_t Length(const int32_t* lengths, int64_t batch, int64_t full) {
  return lengths ? std::clamp<int64_t>(lengths[batch], 0, full) : full;
}

// Has no early exit, so that it is vectorised.
template <typename T, typename Predicate>
bool Any(const T* values, Range range, Predicate holds) {
  if (holds(values[range.begin])) return true;
  T found = 0;
  for (int64_t i = range.begin; i < range.end; ++i) found |= holds(values[i]);
  return found;
}

bool PassesMaskAndSegments(const Row& row, Range keys) {
  if (row.mask && !Any(row.mask, keys, [](uint8_t visible) { return visible != 0; })) return false;
  return !row.segments || Any(row.segments, keys, [&](int32_t id) { return id == row.segment; });
}

inline bool MaySee(const Row& row, Range keys, int64_t tile) {
  keys = keys & row.keys;
  if (keys.empty() || (row.tile_classes && row.tile_classes[tile] == TileClass::kHidden)) return false;
  return !(row.mask || row.segments) || PassesMaskAndSegments(row, keys);
}

}  // namespace

Visibility::Visibility(const Problem& problem) : p_(problem) {
  if (!p_.key_segments) return;
  for (int64_t batch = 0; batch < p_.batch; ++batch) segments_.push_back(FindSegments(batch));
}

std::vector<Visibility::Segment> Visibility::FindSegments(int64_t batch) const {
  const int32_t* ids = p_.key_segments + batch * p_.keys;
  const int64_t length = Length(p_.key_lengths, batch, p_.keys);
  std::vector<Segment> runs, segments;
  for (int64_t begin = 0, end = 0; begin < length; begin = end) {
    while (end < length && ids[end] == ids[begin]) ++end;
    if (ids[begin] >= 0) runs.push_back({ids[begin], false, {begin, end}});
  }
  std::stable_sort(runs.begin(), runs.end(), [](const Segment& a, const Segment& b) { return a.id < b.id; });
  for (const Segment& run : runs) {
    if (segments.empty() || segments.back().id != run.id) {
      segments.push_back(run);
    } else {
      segments.back().scattered = true;
      segments.back().keys.end = run.keys.end;
    }
  }
  return segments;
}

const Visibility::Segment* Visibility::SegmentOf(int64_t batch, int64_t query) const {
  const int32_t id = p_.query_segments[batch * p_.queries + query];
  const auto& segments = segments_[batch];
  const auto found =
      std::partition_point(segments.begin(), segments.end(), [&](const Segment& segment) { return segment.id < id; });
  return found == segments.end() || found->id != id ? nullptr : &*found;
}

std::vector<Run> Visibility::Runs() const {
  std::vector<Run> runs;
  for (int64_t batch = 0; batch < p_.batch; ++batch) {
    const int64_t first_token = batch * p_.queries;
    if (p_.query_starts) {
      // The tokens before the first sequence, and those after the last, make runs that have no keys.
      const int32_t* starts = p_.query_starts + batch * (p_.sequences + 1);
      for (int64_t sequence = -1; sequence <= p_.sequences; ++sequence) {
        const Range queries{sequence < 0 ? 0 : starts[sequence],
                            sequence < p_.sequences ? starts[sequence + 1] : p_.queries};
        if (!queries.empty())
          runs.push_back({batch, queries, p_.token_spans[2 * (first_token + queries.begin) + 1], sequence});
      }
    } else if (p_.batch_invariant && p_.query_segments) {
      const int32_t* ids = p_.query_segments + first_token;
      for (int64_t begin = 0, end = 0; begin < p_.queries; begin = end) {
        while (end < p_.queries && ids[end] == ids[begin]) ++end;
        const Segment* segment = SegmentOf(batch, begin);
        const Range keys = segment ? segment->keys : Range{};
        runs.push_back({batch, {begin, end}, keys.end, 0, keys.begin});
      }
    } else {
      runs.push_back({batch, {0, p_.queries}, p_.keys});
    }
  }
  return runs;
}

// Fills in what the heads of a query have in common.
Row Visibility::DescribeQuery(const Run& run, int64_t query) const {
  const int64_t batch = run.batch, token = batch * p_.queries + query;
  const int64_t traced_offset = p_.offsets ? p_.offsets[p_.offset_per_query ? token : batch] : 0;
  const int64_t place = query + std::clamp<int64_t>(p_.offset + traced_offset, -kMaxOffset, kMaxOffset);
  Row row{};
  row.query = query;
  row.position = p_.query_positions ? p_.query_positions[token] : place;
  if (query >= Length(p_.query_lengths, batch, p_.queries)) return row;

  Range keys{row.position - LeftSide(p_, batch), place + RightSide(p_, batch) + 1};
  // The new keys of a draft are hidden one by one, with the scores.
  if (p_.query_positions) keys.begin = std::min(keys.begin, run.length - run.queries.size());
  if (p_.draft_mask && run.queries.size() <= p_.draft_width) {
    row.draft = p_.draft_mask + token * p_.draft_width;
    keys.end = run.length;
  }
  keys = keys & Range{0, Length(p_.key_lengths, batch, run.length)};
  if (p_.query_segments) {
    const Segment* segment = SegmentOf(batch, query);
    if (!segment) return row;
    row.segment = segment->id;
    keys = keys & segment->keys;
    if (segment->scattered) row.segments = p_.key_segments + batch * p_.keys;
  }
  if (!keys.empty()) row.keys = keys;
  return row;
}

Chunk Visibility::Describe(int64_t unit, Range rows) const {
  return Describe({unit / p_.kv_heads, {0, p_.queries}, p_.keys}, unit % p_.kv_heads, rows);
}

Chunk Visibility::Describe(const Run& run, int64_t kv_head, Range rows) const {
  const int64_t batch = run.batch, group = p_.heads / p_.kv_heads;
  const Broadcast &bias = p_.bias_layout, &mask = p_.mask_layout;
  const int64_t bias_start = bias.BatchOffset(batch), mask_start = mask.BatchOffset(batch);
  Chunk chunk{run, batch, kv_head};
  chunk.rows.reserve(rows.size());
  chunk.keys = {p_.keys, 0};
  chunk.common_keys = {0, p_.keys};
  if (p_.query_positions || (p_.draft_mask && run.queries.size() <= p_.draft_width)) {
    chunk.new_keys = {run.length - run.queries.size(), run.length};
    chunk.common_keys.end = chunk.new_keys.begin;
    if (p_.query_positions) chunk.positions = p_.query_positions + batch * p_.queries + run.queries.begin;
  }

  for (int64_t query = rows.begin / group; query * group < rows.end; ++query) {
    const Row shared = DescribeQuery(run, query);
    const Range members = Range{rows.begin - query * group, rows.end - query * group} & Range{0, group};
    for (int64_t member = members.begin; member < members.end; ++member) {
      const int64_t head = chunk.kv_head * group + member;
      Row& row = chunk.rows.emplace_back(shared);
      row.head = batch * p_.heads + head;
      row.index = (batch * p_.queries + query) * p_.heads + head;
      row.bias_offset = bias_start + head * bias.head_stride + query * bias.query_stride;
      if (p_.mask) {
        const uint8_t* visible = p_.mask + mask_start + head * mask.head_stride + query * mask.query_stride;
        if (mask.key_stride) {
          row.mask = visible;
        } else if (!*visible) {
          row.keys = {};
        }
      }
      chunk.common_keys = chunk.common_keys & (row.mask || row.segments ? Range{} : row.keys);
      if (row.keys.empty()) continue;
      chunk.keys = {std::min(chunk.keys.begin, row.keys.begin), std::max(chunk.keys.end, row.keys.end)};
    }
  }
  if (chunk.keys.empty()) chunk.keys = {};
  return chunk;
}

Range NextBlock(const Chunk& chunk, Range keys, int64_t first, int64_t limit) {
  const int64_t rows = chunk.rows.size(), tile = chunk.TileOf(keys.begin);
  if (chunk.common_keys.Contains(keys)) return {first, std::min(first + limit, rows)};
  if (!chunk.tile_classes.empty() && chunk.tile_classes[tile] == TileClass::kHidden) return {};
  while (first < rows && !MaySee(chunk.rows[first], keys, tile)) ++first;
  if (first == rows) return {};
  int64_t end = first + 1;
  for (int64_t row = end; row < std::min({first + limit, end + kShortestGap, rows}); ++row)
    if (MaySee(chunk.rows[row], keys, tile)) end = row + 1;
  return {first, end};
}

}  // namespace jaxflash::cpu
