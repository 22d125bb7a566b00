-- slurmctld calls this whenever a job ends, is requeued or changes its size. `rigboot slurm` writes
-- it as it starts, and defines ENDED_LOGS and FACTS_FILE above. The head reads what it logs.

local function whole(number)
    return string.format("%.0f", number or 0)
end

local function plain(text, most)
    return ((text or ""):sub(1, most):gsub("%c", " "))
end

-- Slurm notes the user's name only when a job starts.
local function listed_name(uid)
    local file = io.open(FACTS_FILE)
    if file == nil then
        return nil
    end
    local text = "\n" .. file:read("*a")
    file:close()
    return text:match("\nlisted " .. whole(uid) .. " (%S+)")
end

function slurm_jobcomp_log_record(job)
    local now = os.time()
    local is_resizing = job.resizing == 1
    local fields = {
        whole(job.job_id), whole(job.array_job_id), whole(job.array_task_id), whole(job.user_id),
        plain(job.user_name or listed_name(job.user_id), 100),
        is_resizing and "resizing" or whole(job.job_state % 256), whole(job.exit_code),
        whole(job.submit_time), whole(job.start_time), whole(is_resizing and now or job.end_time),
        whole(job.total_cpus), plain(job.gres_used, 1000), plain(job.nodes, 1000),
        plain(job.comment, 100), plain(job.name, 200),
    }
    local log, failure = io.open(ENDED_LOGS .. "/" .. whole(math.floor(now / 60)), "a")
    if log == nil then
        slurm.log_error("cannot log an ended job: %s", failure)
        return slurm.ERROR
    end
    -- The first line break ends whatever a power cut has left of the line before.
    log:write("\n", table.concat(fields, "\t"), "\n")
    log:close()
    return slurm.SUCCESS
end
