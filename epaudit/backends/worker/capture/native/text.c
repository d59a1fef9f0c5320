// Bytes that grow, and the pieces of JSON.
#include "capture.h"

#include <stdarg.h>
#include <stdio.h>

void text_free(Text *text) {
    free(text->data);
    *text = (Text){0};
}

// Room is doubled, and follows from the size.
static size_t room_for(size_t size) {
    size_t room = 64;
    while (room <= size && room < SIZE_MAX / 2) room *= 2;
    return room;
}

char *text_grow(Text *text, size_t more) {
    size_t size = text->size + more;
    if (!text->broken && (!text->data || size >= room_for(text->size))) {
        char *larger = size < SIZE_MAX / 2 ? realloc(text->data, room_for(size)) : NULL;
        text->data = larger ? larger : text->data;
        text->broken = !larger;
    }
    if (text->broken) return NULL;
    text->data[text->size = size] = 0;
    return text->data + size - more;
}

void add_bytes(Text *text, const void *bytes, size_t size) {
    char *place = text_grow(text, size);
    if (place && size) memcpy(place, bytes, size);
}

void add(Text *text, const char *format, ...) {
    va_list arguments;
    char *made;
    va_start(arguments, format);
    int size = vasprintf(&made, format, arguments);
    va_end(arguments);
    if (size < 0) {
        text->broken = true;
        return;
    }
    add_bytes(text, made, size);
    free(made);
}

// The bytes of the UTF-8 character that begins here, or 0 if none does.
static size_t character(const unsigned char *at, size_t left) {
    size_t size = *at < 0x80 ? 1 : *at < 0xc2 ? 0 : *at < 0xe0 ? 2 : *at < 0xf0 ? 3 : 4;
    if (size > left || *at > 0xf4) return 0;
    for (size_t i = 1; i < size; i++)
        if ((at[i] & 0xc0) != 0x80) return 0;
    bool is_too_long = (*at == 0xe0 && at[1] < 0xa0) || (*at == 0xf0 && at[1] < 0x90);
    return is_too_long || (*at == 0xf4 && at[1] > 0x8f) ? 0 : size;
}

// A byte that is not UTF-8 is written as Python writes one in a path.
void add_quoted(Text *text, const char *bytes, size_t size) {
    const unsigned char *at = (const unsigned char *)bytes;
    add_bytes(text, "\"", 1);
    for (size_t i = 0, step; i < size; i += step ? step : 1) {
        step = character(at + i, size - i);
        if (!step || at[i] < ' ' || at[i] == '"' || at[i] == '\\')
            add(text, "\\u%s%02x", step ? "00" : "dc", at[i]);
        else
            add_bytes(text, at + i, step);
    }
    add_bytes(text, "\"", 1);
}

void add_comma(Text *text) {
    if (text->size && !strchr("[{:", text->data[text->size - 1])) add_bytes(text, ",", 1);
}

void add_item(Text *text, Name string) {
    add_comma(text);
    add_quoted(text, string, string ? strlen(string) : 0);
}

void add_key(Text *text, Name key) {
    add_item(text, key);
    add_bytes(text, ":", 1);
}

void add_pair(Text *text, Name key, Name value) {
    add_key(text, key);
    add_item(text, value);
}

Name str(const Text *text) { return text->data ? text->data : ""; }

// It tells contents apart, and keeps no secret.
uint64_t digest(uint64_t sum, const void *bytes, size_t size) {
    sum += size;
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        if (size - at >= 8)
            memcpy(&word, (const char *)bytes + at, 8);
        else
            memcpy(&word, (const char *)bytes + at, size - at);
        sum = (sum ^ word) * 0x9e3779b97f4a7c15u;
        sum ^= sum >> 29;
    }
    return sum;
}
