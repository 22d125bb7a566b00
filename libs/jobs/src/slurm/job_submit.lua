-- slurmctld calls this for each job that is submitted. `rigboot slurm` writes it as it starts, and
-- defines the names in capitals above.

-- Returns the file's lines, each with a line break before it.
local function read(path)
    local file = io.open(path)
    if file == nil then
        return ""
    end
    local text = "\n" .. file:read("*a")
    file:close()
    return text
end

-- Returns whether the facts have a line of this kind for one of the names, which commas divide.
local function lists(facts, kind, names)
    for name in names:gmatch("[^,]+") do
        if facts:find("\n" .. kind .. " " .. name .. "\n", 1, true) then
            return true
        end
    end
    return false
end

-- Slurm reads features from left to right.
local function require_feature(job, feature)
    local wanted = job.features or ""
    job.features = wanted .. (wanted == "" and "" or "&") .. feature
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

local function forward_output(job, facts)
    local can_forward = lists(facts, FORWARDS_OUTPUT, job.partition or "*")
    if not can_forward or lists(facts, "without", job.req_nodes or "") then
        if job.std_out ~= "/dev/null" then
            slurm.log_user("This job's node sends no output to the head. If you cannot write the "
                .. "output file on that node, the job fails at once.")
        end
        return
    end
    local usual = job.array_inx and "slurm-%A_%a.out" or "slurm-%j.out"
    job.std_out = redirected(job.std_out or usual, job.work_dir or "/tmp")
    if job.std_err ~= nil then
        job.std_err = redirected(job.std_err, job.work_dir or "/tmp")
    end
    -- Any other node could not open these files.
    if (job.std_out .. (job.std_err or "")):find(NODE_DIRECTORY, 1, true) then
        require_feature(job, FORWARDS_OUTPUT)
    end
end

-- Slurm prints this as "Requested node configuration is not available".
local NO_SUCH_NODE = 2014

function slurm_job_submit(job, partitions, submit_uid)
    if job.user_id == 0 then
        slurm.log_user("Rigboot runs no job as root. Submit it from an ordinary account.")
        return slurm.ESLURM_ACCESS_DENIED
    end
    local facts = read(FACTS_FILE)
    local uid = string.format("%.0f", job.user_id)
    if facts:find("\nlisted " .. uid .. " ", 1, true) then
        local partition = job.partition or "*"
        -- Slurm itself refuses the name of a partition that does not exist.
        local exists = partition == "*" or lists(facts, "partition", partition)
        if exists and not lists(facts, KNOWS_USERS, partition) then
            slurm.log_user("No node in the partition has the users' accounts. An admin must build "
                .. "the image and the plugin slurm, and boot nodes with them.")
            return NO_SUCH_NODE
        end
        require_feature(job, KNOWS_USERS)
    end
    if job.script ~= nil then
        forward_output(job, facts)
    end
    if TOP_FACTOR ~= nil then
        job.site_factor = tonumber(read(FACTORS_FILE):match("\n" .. uid .. " (%d+)") or TOP_FACTOR)
    end
    return slurm.SUCCESS
end

function slurm_job_modify(change, job, partitions, modify_uid)
    return slurm.SUCCESS
end
