-- A wrk script that posts image files round-robin. Arguments: a file of paths, and the API key.
local requests, next_request = {}, 0

function init(args)
  local headers = {["Authorization"] = "Bearer " .. args[2]}
  for path in io.lines(args[1]) do
    local file = assert(io.open(path, "rb"))
    headers["Content-Type"] = "image/" .. path:match("%w+$")
    requests[#requests + 1] = wrk.format("POST", nil, headers, file:read("*a"))
    file:close()
  end
end

function request()
  next_request = next_request % #requests + 1
  return requests[next_request]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests_per_s": %f, "p50_ms": %f, "p99_ms": %f, "failures": %d}',
    summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
