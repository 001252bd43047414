# The server has become a replica: reads work, and writes fail. Does a page still load if its cache cannot be filled?
proxies:
  read-only-redis:
    listen: 6380
    upstream: redis://localhost:6379
    rules:
      - name: read-only
        match:
          command: [SET, SETEX, PSETEX, SETNX, MSET, "INCR*", "DECR*", DEL, UNLINK, "*EXPIRE", HSET, HMSET, HDEL,
                    "HINCRBY*", "*PUSH", "*POP", SADD, SREM, ZADD, "ZREM*", ZINCRBY, XADD]
        respond: { error: READONLY, message: "You can't write against a read only replica." }
