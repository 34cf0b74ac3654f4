/* The one kind of packet that permits handle, in the format that the Python code uses for all of them:
 *
 *     [[MESSAGE, receipts, key, id, NO_ANSWER, layout], payload]
 *
 * A payload that travels apart has its size in that place. It is msgpack, so each path reads what the other writes.
 */

#include "native.h"

enum { MESSAGE = 0, NO_ANSWER = 0 };
enum { SHORT_ARRAY = 0x90, BIN8 = 0xc4, BIN32 = 0xc6, UINT8 = 0xcc, UINT32 = 0xce, UINT64 = 0xcf, ARRAY16 = 0xdc };

static const unsigned char OPENING[] = {SHORT_ARRAY | 2, SHORT_ARRAY | 6, MESSAGE};

static size_t before_the_wrap(Window window) {
    uint64_t size = window.end - window.at, after_the_first = window.mask - (window.at & window.mask);
    return size <= after_the_first ? size : after_the_first + 1;
}

void window_get(Window window, void *to) {
    size_t first = before_the_wrap(window);
    memcpy(to, window.bytes + (window.at & window.mask), first);
    memcpy((char *)to + first, window.bytes, window.end - window.at - first);
}

void window_put(Window window, const void *from) {
    size_t first = before_the_wrap(window);
    memcpy(window.bytes + (window.at & window.mask), from, first);
    memcpy(window.bytes, (const char *)from + first, window.end - window.at - first);
}

/* Numbers are written at their full width, so that the length is known at once. */
uint64_t packet_size(const Outgoing *message) {
    Py_ssize_t fields = (3 + 9 * message->receipt_count) + message->key.size + 9 + 1 + (5 + message->layout.size);
    return sizeof OPENING + (uint64_t)(fields + 5 + (message->is_apart ? 0 : message->payload.size));
}

static void put_byte(Window *window, uint64_t byte) {
    window->bytes[window->at++ & window->mask] = (unsigned char)byte;
}

static void put_number(Window *window, unsigned tag, uint64_t number, int width) {
    put_byte(window, tag);
    while (width--) {
        put_byte(window, number >> 8 * width);
    }
}

static void put_raw(Window *window, Span span) {
    window->end = window->at + (uint64_t)span.size;
    window_put(*window, span.data);
    window->at = window->end;
}

static void put_binary(Window *window, Span span) {
    put_number(window, BIN32, (uint64_t)span.size, 4);
    put_raw(window, span);
}

/* The window has the packet's size. The key is msgpack already. */
void packet_write(Window window, const Outgoing *message) {
    put_raw(&window, (Span){(const char *)OPENING, sizeof OPENING});
    put_number(&window, ARRAY16, (uint64_t)message->receipt_count, 2);
    for (Py_ssize_t i = 0; i < message->receipt_count; i++) {
        put_number(&window, UINT64, message->receipts[i], 8);
    }
    put_raw(&window, message->key);
    put_number(&window, UINT64, message->id, 8);
    put_byte(&window, NO_ANSWER);
    put_binary(&window, message->layout);
    if (message->is_apart) {
        put_number(&window, UINT32, (uint64_t)message->payload.size, 4);
    } else {
        put_binary(&window, message->payload);
    }
}

/* Reads each byte once, since the peer could change it. After a fault it gives zeros, and never passes the end. */
typedef struct {
    Window rest;
    bool is_sound;
} Reader;

static bool require(Reader *reader, bool condition) {
    return reader->is_sound = reader->is_sound && condition;
}

/* Returns those bytes. */
static Window skip(Reader *reader, uint64_t size) {
    Window skipped = reader->rest;
    if (require(reader, size <= skipped.end - skipped.at)) {
        reader->rest.at += size;
    }
    skipped.end = reader->rest.at;
    return skipped;
}

static unsigned get_byte(Reader *reader) {
    Window byte = skip(reader, 1);
    return reader->is_sound ? ((const volatile unsigned char *)byte.bytes)[byte.at & byte.mask] : 0;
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

/* False unless the window holds just one packet, of this kind and on this key. */
bool packet_read(Window window, Span key, Incoming *message) {
    Reader reader = {window, true};
    expect(&reader, (Span){(const char *)OPENING, sizeof OPENING});
    message->receipt_count = at_most(&reader, get_array_size(&reader), MAX_RECEIPTS);
    for (Py_ssize_t i = 0; i < message->receipt_count; i++) {
        message->receipts[i] = get_unsigned(&reader);
    }
    expect(&reader, key);
    message->id = get_unsigned(&reader);
    require(&reader, get_byte(&reader) == NO_ANSWER);
    message->layout_size = at_most(&reader, get_number(&reader, get_byte(&reader), BIN8, BIN32), MAX_LAYOUT_BYTES);
    Window layout = skip(&reader, (uint64_t)message->layout_size);
    unsigned tag = get_byte(&reader);
    bool is_apart = tag >= UINT8;
    message->payload_size = is_apart ? get_number(&reader, tag, UINT8, UINT32) : get_number(&reader, tag, BIN8, BIN32);
    message->payload = skip(&reader, is_apart ? 0 : message->payload_size);
    if (!require(&reader, reader.rest.at == window.end)) {
        return false;
    }
    window_get(layout, message->layout);
    return true;
}
