project: shop
provider: local
registry: ${SCRATCH}/registry.db
online_store:
  type: redis
  connection_string: 127.0.0.1:${REDIS_PORT}
entity_key_serialization_version: 3
