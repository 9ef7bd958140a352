-- Argo CD's health check for an AddressPool or an AddressClaim, which it gives as `obj`.
local status = obj.status or {}
if status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "waiting for cidrd-agent" }
end

local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  if condition.status == "True" then
    conditions[condition.type] = condition
  end
end
if conditions.Stalled then
  return { status = "Degraded", message = conditions.Stalled.message }
end
if conditions.Ready then
  return { status = "Healthy", message = "" }
end
local waiting = conditions.Reconciling or {}
return { status = waiting.reason == "PoolPaused" and "Suspended" or "Progressing", message = waiting.message or "" }
