"""Spools: the files beside a store in which takes wait until they are committed.

A spool is a run of records, whose headers `files` defines. A record's body depends on its `Kind`:

    START   JSON: `format`, the id of the `store`, `fields` as in the root, `split`, `metadata`, and `field_edits`, the
            number of field edits that the store had with those fields.
    ROWS    Rows of a raw field, or one zstd frame of the rows of a zstd field.
    STREAM  Before a field's first video packet: the content of its `stsd` box, and a packet table for the codec.
    FILES   A `FILE_ENTRY` for each row, and then the texts, pictures or packets.
    END     JSON: `steps`, `terminated` and the final `metadata`. It precedes the last rows, and counts only if they are
            all there.

The commit of a take adds its id to the root's `takes`, and drops from there the ids whose spools are gone.
"""
