-- slurmctld calls this for each job that is submitted. `rigboot slurm` writes it as it starts, and
-- defines NODE_DIRECTORY and FORWARDING_MARK above.

local function exists(path)
    local file = io.open(path)
    return file ~= nil and file:close()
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
    if job.script ~= nil and exists(FORWARDING_MARK) then
        local usual = job.array_inx and "slurm-%A_%a.out" or "slurm-%j.out"
        job.std_out = redirected(job.std_out or usual, job.work_dir or "/tmp")
        if job.std_err ~= nil then
            job.std_err = redirected(job.std_err, job.work_dir or "/tmp")
        end
    end
    return slurm.SUCCESS
end

function slurm_job_modify(change, job, partitions, modify_uid)
    return slurm.SUCCESS
end
