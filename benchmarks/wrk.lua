-- Posts each line of the file $BODIES in turn to $ADDRESSES, and prints the run's figures as JSON. See wrk.py.

local messages = {}
local sent = 0
local threads = 0

function setup(thread)
  local addresses = {}
  for host, port in os.getenv("ADDRESSES"):gmatch("(%S+):(%d+)") do
    table.insert(addresses, wrk.lookup(host, port)[1])
  end
  thread.addr = addresses[threads % #addresses + 1]
  threads = threads + 1
end

function init()
  for body in io.lines(os.getenv("BODIES")) do
    table.insert(messages, wrk.format("POST", nil, { ["Content-Type"] = "application/json" }, body))
  end
end

function request()
  sent = sent + 1
  return messages[sent % #messages + 1]
end

function response(status, _, body)
  if status ~= 200 then
    io.stderr:write("HTTP ", status, ": ", body or "", "\n")
    os.exit(1)
  end
end

function done(summary, latency)
  local errors = summary.errors
  local lost = errors.connect + errors.read + errors.write + errors.timeout
  if lost > 0 or summary.requests == 0 then
    io.stderr:write(summary.requests, " requests were answered, and ", lost, " failed or timed out\n")
    os.exit(1)
  end
  -- wrk counts in microseconds.
  print(string.format(
    '{"per_second": %f, "median_ms": %f, "p99_ms": %f}',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3
  ))
end
