/* The one kind of packet that permits handle, in the format that the Python code uses for all of them:
 *
 *     length, [[MESSAGE, receipts, key, id, NO_ANSWER, layout], payload, []]
 *
 * The length is four bytes, little-endian, and the rest is msgpack. So either path reads what the other writes.
 */

#include "native.h"

enum { MESSAGE = 0, NO_ANSWER = 0, LENGTH_BYTES = 4 };
enum { SHORT_ARRAY = 0x90, BIN8 = 0xc4, BIN32 = 0xc6, UINT8 = 0xcc, UINT64 = 0xcf, ARRAY16 = 0xdc };

static const unsigned char OPENING[] = {SHORT_ARRAY | 3, SHORT_ARRAY | 6, MESSAGE};

/* Numbers are written at their full width, so that the length is known at once. */
uint64_t packet_size(Py_ssize_t receipt_count, Span key, Span layout, Span payload) {
    Py_ssize_t fields = (3 + 9 * receipt_count) + key.size + 9 + 1 + (5 + layout.size);
    return LENGTH_BYTES + sizeof OPENING + (uint64_t)(fields + (5 + payload.size) + 1);
}

typedef struct {
    Ring *ring;
    uint64_t at;
} Writer;

static void put_byte(Writer *writer, uint64_t byte) {
    writer->ring->out->bytes[writer->at++ % RING_BYTES] = (unsigned char)byte;
}

static void put_number(Writer *writer, unsigned tag, uint64_t number, int width) {
    put_byte(writer, tag);
    while (width--) {
        put_byte(writer, number >> 8 * width);
    }
}

static void put_raw(Writer *writer, Span span) {
    ring_put(writer->ring, writer->at, span.data, (size_t)span.size);
    writer->at += (uint64_t)span.size;
}

static void put_binary(Writer *writer, Span span) {
    put_number(writer, BIN32, (uint64_t)span.size, 4);
    put_raw(writer, span);
}

/* The caller has made sure of the room. `key` is msgpack already. */
void packet_write(Ring *ring, const uint64_t *receipts, Py_ssize_t count, Span key, uint64_t id, Span layout,
                  Span payload) {
    Writer writer = {ring, ring->written};
    uint64_t length = packet_size(count, key, layout, payload) - LENGTH_BYTES;
    for (int i = 0; i < LENGTH_BYTES; i++) {
        put_byte(&writer, length >> 8 * i);
    }
    put_raw(&writer, (Span){(const char *)OPENING, sizeof OPENING});
    put_number(&writer, ARRAY16, (uint64_t)count, 2);
    for (Py_ssize_t i = 0; i < count; i++) {
        put_number(&writer, UINT64, receipts[i], 8);
    }
    put_raw(&writer, key);
    put_number(&writer, UINT64, id, 8);
    put_byte(&writer, NO_ANSWER);
    put_binary(&writer, layout);
    put_binary(&writer, payload);
    put_byte(&writer, SHORT_ARRAY);
    ring_publish(ring, writer.at);
}

/* Reads each byte once, since the peer could change it. After a fault it gives zeros, and never passes `end`. */
typedef struct {
    const Ring *ring;
    uint64_t at, end;
    bool is_sound;
} Reader;

static bool require(Reader *reader, bool condition) {
    return reader->is_sound = reader->is_sound && condition;
}

/* Returns where those bytes began. */
static uint64_t skip(Reader *reader, uint64_t size) {
    uint64_t start = reader->at;
    if (require(reader, size <= reader->end - start)) {
        reader->at += size;
    }
    return start;
}

static unsigned get_byte(Reader *reader) {
    const volatile unsigned char *bytes = reader->ring->in->bytes;
    uint64_t at = skip(reader, 1);
    return reader->is_sound ? bytes[at % RING_BYTES] : 0;
}

static void expect(Reader *reader, Span span) {
    for (Py_ssize_t i = 0; i < span.size; i++) {
        require(reader, get_byte(reader) == (unsigned char)span.data[i]);
    }
}

static uint64_t get_digits(Reader *reader, int width) {
    uint64_t number = 0;
    while (width--) {
        number = number << 8 | get_byte(reader);
    }
    return number;
}

/* In msgpack, each tag of such a family doubles the width. */
static uint64_t get_number(Reader *reader, unsigned tag, unsigned first, unsigned last) {
    return require(reader, first <= tag && tag <= last) ? get_digits(reader, 1 << (tag - first)) : 0;
}

static uint64_t get_unsigned(Reader *reader) {
    unsigned tag = get_byte(reader);
    return tag < 0x80 ? tag : get_number(reader, tag, UINT8, UINT64);
}

static uint64_t get_binary_size(Reader *reader) {
    return get_number(reader, get_byte(reader), BIN8, BIN32);
}

static uint64_t get_array_size(Reader *reader) {
    unsigned tag = get_byte(reader);
    if ((tag & 0xf0) == SHORT_ARRAY) {
        return tag & 0x0f;
    }
    return require(reader, tag == ARRAY16) ? get_digits(reader, 2) : 0;
}

static Py_ssize_t at_most(Reader *reader, uint64_t size, uint64_t limit) {
    return require(reader, size <= limit) ? (Py_ssize_t)size : 0;
}

/* False unless the next packet is whole, of this kind and on this key. It consumes nothing. */
bool packet_read(const Ring *ring, Span key, Message *message) {
    int64_t unread = ring_unread(ring);
    Reader reader = {ring, ring->read, ring->read + (uint64_t)unread, unread > 0};
    uint64_t length = 0;
    for (int i = 0; i < LENGTH_BYTES; i++) {
        length |= (uint64_t)get_byte(&reader) << 8 * i;
    }
    if (!require(&reader, length <= reader.end - reader.at)) {
        return false;
    }
    message->end = reader.end = reader.at + length;
    expect(&reader, (Span){(const char *)OPENING, sizeof OPENING});
    message->receipt_count = at_most(&reader, get_array_size(&reader), MAX_RECEIPTS);
    for (Py_ssize_t i = 0; i < message->receipt_count; i++) {
        message->receipts[i] = get_unsigned(&reader);
    }
    expect(&reader, key);
    message->id = get_unsigned(&reader);
    require(&reader, get_byte(&reader) == NO_ANSWER);
    message->layout_size = at_most(&reader, get_binary_size(&reader), MAX_LAYOUT_BYTES);
    uint64_t layout_at = skip(&reader, (uint64_t)message->layout_size);
    message->payload_size = get_binary_size(&reader);
    message->payload_at = skip(&reader, message->payload_size);
    require(&reader, get_byte(&reader) == SHORT_ARRAY);
    if (!require(&reader, reader.at == reader.end)) {
        return false;
    }
    ring_get(ring, layout_at, message->layout, (size_t)message->layout_size);
    return true;
}
