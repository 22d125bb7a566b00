-- slurmctld calls this for each job that is submitted. `rigboot slurm` writes it as it starts, and
-- defines NODE_DIRECTORY, FORWARDS_OUTPUT and FORWARDING_FILE above.

-- Returns whether the job can run on a node that forwards output. The file has a line for each
-- partition with such a node, and for each node that forwards none.
local function can_forward(job)
    local file = io.open(FORWARDING_FILE)
    if file == nil then
        return false
    end
    local text = "\n" .. file:read("*a")
    file:close()
    local function lists(kind, names)
        for name in names:gmatch("[^,]+") do
            if text:find("\n" .. kind .. " " .. name .. "\n", 1, true) then
                return true
            end
        end
        return false
    end
    return lists("partition", job.partition or "*") and not lists("without", job.req_nodes or "")
end

local function literal(text)
    return (text:gsub("%%", "%%%%"))
end

-- Returns the pattern for a file in the job's output directory on the node. Slurm still fills in
-- the user's own fields, such as %j, and the rest of the path says where the file belongs.
local function redirected(pattern, work_dir)
    if pattern:find("\\", 1, true) then
        -- To Slurm, a backslash means that the name has no fields.
        pattern = literal((pattern:gsub("\\", "")))
    end
    if pattern:sub(1, 1) ~= "/" then
        pattern = literal(work_dir) .. "/" .. pattern
    end
    local parts = {}
    for part in pattern:gmatch("[^/]+") do
        if part == ".." then
            table.remove(parts)
        elseif part ~= "." then
            table.insert(parts, part)
        end
    end
    local path = "/" .. table.concat(parts, "/")
    if parts[1] == "dev" and parts[2] ~= "shm" then
        return path
    end
    return NODE_DIRECTORY .. "/%j" .. path
end

function slurm_job_submit(job, partitions, submit_uid)
    if job.user_id == 0 then
        slurm.log_user("Rigboot runs no job as root. Submit it from an ordinary account.")
        return slurm.ESLURM_ACCESS_DENIED
    end
    if job.script ~= nil and can_forward(job) then
        local usual = job.array_inx and "slurm-%A_%a.out" or "slurm-%j.out"
        job.std_out = redirected(job.std_out or usual, job.work_dir or "/tmp")
        if job.std_err ~= nil then
            job.std_err = redirected(job.std_err, job.work_dir or "/tmp")
        end
        -- Any other node could not open these files. Slurm reads features from left to right.
        if (job.std_out .. (job.std_err or "")):find(NODE_DIRECTORY, 1, true) then
            local wanted = job.features or ""
            job.features = wanted .. (wanted == "" and "" or "&") .. FORWARDS_OUTPUT
        end
    end
    return slurm.SUCCESS
end

function slurm_job_modify(change, job, partitions, modify_uid)
    return slurm.SUCCESS
end
