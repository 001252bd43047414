-- Version 1 of the format. A change needs a new version, a migration in folder.rs, and a new fixture beside the old.
CREATE TABLE messages (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    secret BLOB NOT NULL,
    state INTEGER NOT NULL,
    destination TEXT NOT NULL,
    accepted INTEGER NOT NULL,
    since INTEGER NOT NULL,
    due INTEGER NOT NULL,
    tries INTEGER NOT NULL,
    request TEXT NOT NULL,
    failure TEXT,
    size INTEGER NOT NULL
) STRICT;
CREATE INDEX in_order ON messages (state, destination);
CREATE INDEX by_due ON messages (state, destination, due);

-- Apart, so that a failed try does not write the body again.
CREATE TABLE contents (number INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, head BLOB NOT NULL, body BLOB NOT NULL) STRICT;

-- Kept as messages change, so that opening a store never has to count them.
CREATE TABLE totals (
    state INTEGER NOT NULL,
    destination TEXT NOT NULL,
    count INTEGER NOT NULL,
    size INTEGER NOT NULL,
    PRIMARY KEY (state, destination)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER added AFTER INSERT ON messages BEGIN
    INSERT INTO totals VALUES (new.state, new.destination, 1, new.size)
    ON CONFLICT DO UPDATE SET count = count + 1, size = size + new.size;
END;
CREATE TRIGGER moved AFTER UPDATE ON messages
WHEN (old.state, old.destination, old.size) != (new.state, new.destination, new.size) BEGIN
    UPDATE totals SET count = count - 1, size = size - old.size WHERE state = old.state AND destination = old.destination;
    INSERT INTO totals VALUES (new.state, new.destination, 1, new.size)
    ON CONFLICT DO UPDATE SET count = count + 1, size = size + new.size;
END;
CREATE TRIGGER removed AFTER DELETE ON messages BEGIN
    UPDATE totals SET count = count - 1, size = size - old.size WHERE state = old.state AND destination = old.destination;
    DELETE FROM contents WHERE number = old.number;
END;
