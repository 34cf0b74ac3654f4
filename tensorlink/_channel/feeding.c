/* Frames on their way in, from the link or straight from its wire.
 *
 * A frame is read from the wire only if it leaves nothing for the core to do. Any other stays there for the link, as
 * does one that breaks the rules, so that every error is raised under the lock.
 */
#include "native.h"

typedef struct {
    Header header;
    uint64_t acks[MAX_ACKS];
} Incoming;

static PyObject *refuse(const char *what) {
    if (!PyErr_ExceptionMatches(PyExc_MemoryError)) { /* which would be no fault of the peer's */
        PyErr_SetString(ProtocolError, what);
    }
    return NULL;
}

static PyObject *as_bytes(Span span) {
    return PyBytes_FromStringAndSize(span.data, span.size);
}

/* Each byte is read once, since the peer could change it. False unless the header fits a frame of this size. */
static bool read_header(Cursor *cursor, uint64_t size, Incoming *in) {
    Header *header = &in->header;
    get(cursor, header, sizeof(Header));
    if (header->kind > CONTROL || header->wants > MAX_WANTS || header->ack_count > MAX_ACKS ||
        size != sizeof(Header) + 8u * header->ack_count + (uint64_t)header->key_size + header->body_size) {
        return false;
    }
    get(cursor, in->acks, 8u * header->ack_count);
    return true;
}

static bool is_next(const Channel *channel, const Header *header) {
    return header->sequence == channel->received + 1 && header->received <= channel->sent;
}

static PyObject *entry_of(PyObject *table, uint64_t id) {
    PyObject *key = PyLong_FromUnsignedLongLong(id), *entry = key ? PyDict_GetItemWithError(table, key) : NULL;
    Py_XDECREF(key);
    return entry;
}

static bool forget(PyObject *table, uint64_t id) {
    PyObject *key = PyLong_FromUnsignedLongLong(id);
    bool has_worked = key && PyDict_DelItem(table, key) == 0;
    Py_XDECREF(key);
    return has_worked;
}

static bool are_all_unread(const Channel *channel, const Incoming *in) {
    for (unsigned i = 0; i < in->header.ack_count; i++) {
        if (!entry_of(channel->unread, in->acks[i])) {
            return false;
        }
    }
    return true;
}

/* What every frame says: how far its sender has received, and which messages its program has taken. */
static bool take_note(Channel *channel, const Incoming *in) {
    for (unsigned i = 0; i < in->header.ack_count; i++) {
        PyObject *entry = entry_of(channel->unread, in->acks[i]);
        if (entry) {
            Outlet *outlet = as_type(PyTuple_GetItem(entry, 0), OutletType);
            if (!outlet) {
                return false;
            }
            charge(outlet, -1, -PyLong_AsLongLong(PyTuple_GetItem(entry, 1)));
            bool is_starved = PyObject_Size(outlet->blocked);
            if ((is_starved && PyDict_SetItem(channel->ledger->repaid, (PyObject *)outlet, Py_None)) ||
                !forget(channel->unread, in->acks[i])) {
                return false;
            }
        }
    }
    channel->received = in->header.sequence;
    channel->held = Py_MAX(channel->held, in->header.received);
    return true;
}

/* A borrowed entry, or None. */
static PyObject *at_number(PyObject *table, uint16_t number) {
    return number < TABLE_SIZE ? PyList_GetItem(table, number) : Py_None;
}

/* The inlet that takes this key's next message without the core, or NULL. `entitled` is its receive, if any. */
static Inlet *plain_inlet(const Channel *channel, uint16_t number, PyObject **entitled) {
    Inlet *inlet = (Inlet *)at_number(channel->inlets, number);
    *entitled = NULL;
    if (!inlet || !PyObject_TypeCheck((PyObject *)inlet, InletType) || !inlet->is_open) {
        return NULL;
    }
    Py_ssize_t place = PyObject_Size(inlet->messages);
    if (place < PyObject_Size(inlet->receives)) {
        if (!(*entitled = PySequence_GetItem(inlet->receives, place))) {
            return NULL;
        }
        Py_DECREF(*entitled); /* the line holds it */
        if (truth_of(*entitled, name_callbacks)) {
            return NULL;
        }
    }
    return inlet;
}

static bool deliver(Inlet *inlet, PyObject *entitled, Message *message) {
    PyObject *result = PyObject_CallMethodObjArgs(inlet->messages, name_append, message, NULL);
    Py_XDECREF(result);
    return result && (!entitled || set(entitled, name_done, Py_True));
}

static bool is_plain(PyObject *slot) {
    return truth_of(slot, name_is_plain) > 0 && !truth_of(slot, name_done) && !truth_of(slot, name_callbacks);
}

static bool book_reply(Channel *channel, PyObject *slot, Message *message) {
    PyObject *counts = PyObject_GetAttr(slot, name_counts);
    bool has_worked = counts && forget(channel->awaited, message->id) &&
                      (counts == Py_None || message->layout == Py_None ||
                       count_arrival(counts, message->number, message));
    Py_XDECREF(counts);
    return has_worked;
}

static bool settle(PyObject *slot, Message *message) {
    return set(slot, name_message, (PyObject *)message) && set(slot, name_is_settled, Py_True) &&
           set(slot, name_done, Py_True);
}

static PyObject *layout_of(Channel *channel, uint16_t number, Span data, PyObject *payload) {
    Ledger *ledger = channel->ledger;
    PyObject *layout;
    if (number >= TABLE_SIZE && number != UNNUMBERED) {
        return refuse("an unknown layout");
    }
    if (data.size) {
        if (!(layout = PyObject_CallFunction(ledger->parse_layout, "N", as_bytes(data)))) {
            return NULL;
        }
        if (number != UNNUMBERED) {
            PyList_SetItem(channel->layouts, number, Py_NewRef(layout));
        }
    } else if ((layout = at_number(channel->layouts, number)) == Py_None) {
        return number == UNNUMBERED ? Py_NewRef(Py_None) : refuse("an unknown layout");
    } else {
        Py_INCREF(layout);
    }
    long long expected, size;
    int has_device = truth_of(payload, name_device);
    if (has_device < 0 || !number_of(payload, name_size, &size) || !number_of(layout, name_size, &expected)) {
        Py_DECREF(layout);
        return NULL;
    }
    channel->last_size = (size_t)size;
    if (has_device || size != expected) {
        PyObject *result = PyObject_CallFunctionObjArgs(ledger->check_payload, layout, payload, NULL);
        if (!result) {
            Py_CLEAR(layout);
        }
        Py_XDECREF(result);
    }
    return layout;
}

static PyObject *on_message(Channel *channel, uint16_t number, Span name, Message *message) {
    static const char *const incomplete = "a message without a key or a layout";
    if (number >= TABLE_SIZE || message->layout == Py_None) {
        return refuse(incomplete);
    }
    if (name.size) {
        PyObject *key = PyUnicode_DecodeUTF8(name.data, name.size, "surrogatepass");
        if (!key) {
            return refuse(incomplete);
        }
        PyList_SetItem(channel->keys, number, key);
        PyList_SetItem(channel->inlets, number, Py_NewRef(Py_None));
    } else if (at_number(channel->keys, number) == Py_None) {
        return refuse(incomplete);
    }
    message->is_ack_due = true;
    PyObject *entitled;
    Inlet *inlet = plain_inlet(channel, number, &entitled);
    if (inlet) {
        return deliver(inlet, entitled, message) ? Py_NewRef(Py_None) : NULL;
    }
    return PyErr_Occurred() ? NULL : Py_BuildValue("iOiO", MESSAGE, at_number(channel->keys, number), number, message);
}

static PyObject *on_reply(Channel *channel, Message *message) {
    PyObject *slot = Py_XNewRef(entry_of(channel->awaited, message->id)), *result = NULL;
    if (!slot) {
        return refuse("a reply that nobody expects");
    }
    if (book_reply(channel, slot, message)) {
        if (is_plain(slot)) {
            result = settle(slot, message) ? Py_NewRef(Py_None) : NULL;
        } else if (!PyErr_Occurred()) {
            result = Py_BuildValue("iOO", REPLY, slot, message);
        }
    }
    Py_DECREF(slot);
    return result;
}

/* feed(frame, payload) */
FAST(Channel_feed) {
    Channel *channel = (Channel *)self;
    Span frame;
    if (!takes(given, 2) || !as_span(arguments[0], &frame)) {
        return NULL;
    }
    if ((size_t)frame.size < sizeof(Header)) {
        return refuse("a frame without a header");
    }
    Incoming in;
    Header *header = &in.header;
    Cursor cursor = {(unsigned char *)frame.data, UINT64_MAX, 0};
    if (!read_header(&cursor, (uint64_t)frame.size, &in)) {
        return refuse("an unknown frame");
    }
    Span name = {frame.data + cursor.at, header->key_size}, body = {name.data + name.size, header->body_size};
    if (channel->is_open) {
        if (header->sequence <= channel->received) { /* it has been replayed */
            return Py_NewRef(Py_None);
        }
        if (!is_next(channel, header)) {
            return refuse("a frame out of sequence");
        }
        if (!are_all_unread(channel, &in)) {
            return refuse("an ack for a message that was not sent");
        }
        if (!take_note(channel, &in)) {
            return NULL;
        }
    }
    if (!channel->is_open || header->kind >= ACK) {
        return header->kind == CONTROL ? Py_BuildValue("iN", CONTROL, as_bytes(body)) : Py_NewRef(Py_None);
    }
    PyObject *layout = layout_of(channel, header->layout_number, body, arguments[1]), *result = NULL;
    Message *message = layout ? new_message(channel, header->id, header->wants, layout, arguments[1]) : NULL;
    if (message) {
        message->number = ++channel->ledger->number;
        result = header->kind == REPLY ? on_reply(channel, message)
                                       : on_message(channel, header->key_number, name, message);
    }
    Py_XDECREF((PyObject *)message);
    Py_XDECREF(layout);
    return result;
}

/* WHOLE if a frame has been read. The caller looks for an error. */
Sighting read_directly(Channel *channel, Wire *wire) {
    Incoming in;
    Header *header = &in.header;
    Packet packet;
    Cursor cursor;
    Sighting sighting = wire->does->peek(wire, &packet, &cursor);
    if (sighting != WHOLE) {
        return sighting;
    }
    if (packet.frame_size < sizeof(Header) || !read_header(&cursor, packet.frame_size, &in) ||
        header->kind == CONTROL || header->key_size || header->body_size || !is_next(channel, header) ||
        (header->ack_count && (PyDict_Size(channel->ledger->starved) || !are_all_unread(channel, &in)))) {
        return FOR_THE_LINK;
    }
    PyObject *layout = header->kind == ACK ? Py_None : at_number(channel->layouts, header->layout_number);
    PyObject *entitled = NULL, *slot = NULL;
    Inlet *inlet = NULL;
    long long size = 0;
    bool is_known = layout == Py_None ? header->kind != MESSAGE && header->layout_number == UNNUMBERED
                                      : number_of(layout, name_size, &size);
    if (!is_known || size != packet.payload_size ||
        (header->kind == REPLY && (!(slot = entry_of(channel->awaited, header->id)) || !is_plain(slot))) ||
        (header->kind == MESSAGE && !(inlet = plain_inlet(channel, header->key_number, &entitled)))) {
        return FOR_THE_LINK;
    }
    Message *message = new_message(channel, header->id, header->wants, layout, NULL);
    if (!message) {
        return FOR_THE_LINK;
    }
    message->is_ack_due = inlet != NULL;
    message->place = cursor;
    message->size = packet.payload_size;
    Py_XINCREF(slot);
    bool has_worked = wire->does->hand_over(wire, message) && take_note(channel, &in);
    if (has_worked && header->kind != ACK) {
        message->number = ++channel->ledger->number;
        channel->last_size = message->size;
        channel->ledger->reads++;
        has_worked = slot ? book_reply(channel, slot, message) && settle(slot, message)
                          : deliver(inlet, entitled, message);
    }
    Py_XDECREF(slot);
    Py_DECREF((PyObject *)message);
    return has_worked ? WHOLE : FOR_THE_LINK;
}
